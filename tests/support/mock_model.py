"""A scripted model on loopback that speaks the three APIs that the real hosts call.

A script maps a word of the user's prompt to steps; a step is a list of `[tool, arguments]` calls made at once. After
the last step the model returns FINAL_TEXT.
Every tool result that it reads is appended to a file, beside its last request.
"""

import json
import uuid
from http.server import BaseHTTPRequestHandler

FINAL_TEXT = "Finito"


def create_handler(scripts, results_path):
    remaining_steps = {word: list(steps) for word, steps in scripts.items()}
    result_ids = {json.loads(line)[0] for line in results_path.read_text().splitlines()}

    def pop_calls(request):
        """Consume the next step, so that messages which the host injects cannot restart a script."""
        turns = request.get("messages") or request.get("input") or request.get("contents") or []
        if not request.get("tools"):  # A side request: a title, a summary.
            return []
        results_path.with_name("request.json").write_text(json.dumps(request))
        message = json.dumps([turn for turn in turns if turn.get("role") == "user"])
        word = max(remaining_steps, key=message.rfind)
        return remaining_steps[word].pop(0) if word in message and remaining_steps[word] else []

    def log_results(request):
        with open(results_path, "a") as results:
            for key, result in _extract_results(request):
                if key not in result_ids:
                    result_ids.add(key)
                    results.write(json.dumps([key, json.dumps(result, ensure_ascii=False)]) + "\n")

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            log_results(request)
            build_events = (
                _build_gemini_events
                if "/v1beta/" in self.path
                else _build_openai_events
                if "/responses" in self.path
                else _build_anthropic_events
            )
            events = build_events(pop_calls(request))
            body = "".join(
                (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
                for event in events
            ).encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Model


def _extract_results(request):
    for message in request.get("messages", []):
        for block in message["content"] if isinstance(message["content"], list) else []:
            if block["type"] == "tool_result":
                yield block["tool_use_id"], block.get("content")
    for item in request.get("input", []):
        if item.get("type") == "function_call_output":
            yield item["call_id"], item["output"]
    for content in request.get("contents", []):
        for part in content["parts"]:
            if "functionResponse" in part:
                yield part["functionResponse"]["id"], part["functionResponse"]["response"]


def _generate_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:20]}"


def _build_anthropic_events(calls):
    usage = {"input_tokens": 10, "output_tokens": 5}
    message = {"id": _generate_id("msg"), "type": "message", "role": "assistant", "model": "mock-model", "content": []}
    yield {"type": "message_start", "message": {**message, "usage": usage}}
    blocks = [
        (
            {"type": "tool_use", "id": _generate_id("toolu"), "name": tool, "input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(args)},
        )
        for tool, args in calls
    ] or [({"type": "text", "text": ""}, {"type": "text_delta", "text": FINAL_TEXT})]
    for index, (block, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if calls else "end_turn"}, "usage": usage}
    yield {"type": "message_stop"}


def _build_openai_events(calls):
    response = {"id": _generate_id("resp")}
    yield {"type": "response.created", "response": response}
    for tool, args in calls:
        namespace, _, name = tool.rpartition("__")
        item = {"type": "function_call", "call_id": _generate_id("call"), "name": name, "arguments": json.dumps(args)}
        yield {"type": "response.output_item.done", "item": item | ({"namespace": namespace} if namespace else {})}
    if not calls:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": FINAL_TEXT}]}
        yield {"type": "response.output_item.done", "item": item}
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    yield {"type": "response.completed", "response": {**response, "usage": usage}}


def _build_gemini_events(calls):
    parts = [{"functionCall": {"id": _generate_id("call"), "name": tool, "args": args}} for tool, args in calls]
    yield {
        "candidates": [
            {"content": {"role": "model", "parts": parts or [{"text": FINAL_TEXT}]}, "finishReason": "STOP"}
        ],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15},
    }
