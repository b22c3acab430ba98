"""Convert a command line's syntax tree to simple commands, in execution order."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from itertools import dropwhile
from typing import Final

from tree_sitter import Language, Node, Parser

from owl_ledger.detect.shell.command import Command
from owl_ledger.detect.shell.loops import count_arithmetic_loop, count_loop_values, count_output_items, multiply_counts
from owl_ledger.detect.shell.wrappers import SHELLS, expand_wrappers, get_nested_line

MAX_DEPTH: Final = 60  # Deeper commands are still listed, without their context.
MAX_ITERATIONS: Final = 100  # Unrolled loop iterations and inlined function calls in one line.
MAX_VARIABLES: Final = 200
MAX_VALUE_LENGTH: Final = 65536  # Longer variable values are not expanded.

_SUBSTITUTIONS: Final = ("command_substitution", "process_substitution")
_PASS_THROUGH_FILTERS: Final = ("tee ", "cat", "jq .\n")
_STATEFUL_BUILTINS: Final = ("read", "alias", "trap", "set", "shift")
_REDIRECTS: Final = ("file_redirect", "heredoc_redirect", "herestring_redirect")


@cache
def _load_grammar() -> Language:
    # The package's __init__ imports importlib.resources, which costs more than all the rest of a hook's work.
    package = PathFinder.find_spec("tree_sitter_bash")
    binding = package and PathFinder.find_spec("tree_sitter_bash._binding", package.submodule_search_locations)
    if not binding or not binding.loader or not (module := binding.loader.create_module(binding)):
        raise ModuleNotFoundError("tree_sitter_bash")
    binding.loader.exec_module(module)
    return Language(module.language())


@lru_cache(maxsize=16)
def parse_commands(line: str, *, is_literal: bool = False) -> tuple[Command, ...]:
    """With `is_literal`, function calls and `find -exec` are not expanded. Stored fingerprints hash that form."""
    visitor = _SyntaxVisitor(is_literal)
    visitor.visit_line(line, Command((), {}), 0)
    commands: list[Command | None] = list(visitor.commands)
    for function in visitor.definitions:
        # A function without a call keeps its commands: a persistent shell may call it later, any number of times.
        is_kept = function.is_unbounded or not function.is_called
        for index in function.command_range:
            command = commands[index]
            commands[index] = command._replace(repeat_count=None) if command and is_kept else None
    return tuple(filter(None, commands))


class _Function:
    """A shell function or an alias."""

    def __init__(self, body: Node, command_range: range, *, is_alias: bool) -> None:
        self.body = body
        self.is_alias = is_alias
        # Whether it certainly replaces the program of the same name. A shell may not expand aliases at all.
        self.is_shadowing = not is_alias and _is_top_level(body.parent)
        self.command_range = command_range  # The commands listed for its definition.
        self.is_called = self.is_running = False
        self.is_unbounded = False  # It is recursive, or some of its calls were not inlined.


def _is_top_level(node: Node | None) -> bool:
    return node is not None and node.parent is not None and node.parent.type == "program"


def _parse_syntax_tree(line: str) -> Node:
    return Parser(_load_grammar()).parse(line.encode(errors="replace")).root_node


def _get_source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _remove_escapes(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", r"\1", text) if "\\" in text else text


class _SyntaxVisitor:
    """`enclosing` carries the input, redirections and repeat count that outer syntax gives to inner commands."""

    def __init__(self, is_literal: bool) -> None:
        self.is_literal = is_literal
        self.functions: dict[str, _Function] = {}
        self.definitions: list[_Function] = []  # Includes those that a later definition replaced.
        self.files: dict[str, str] = {}  # The content of each file that the line writes, by base name.
        self.branch_depth = 0
        self.repeat_count: int | None = 1  # Of the node being visited, for its command substitutions.
        self.commands: list[Command] = []
        self.variables: dict[str, str] = {}
        self.remaining_iterations = MAX_ITERATIONS

    def visit_line(self, line: str, enclosing: Command, depth: int) -> None:
        self.visit_node(_parse_syntax_tree(line), enclosing, depth)

    def visit_node(self, node: Node, enclosing: Command, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.flatten_subtree(node)
            return
        depth, self.repeat_count = depth + 1, enclosing.repeat_count
        match node.type:
            case "command":
                self.visit_command(node, enclosing, depth)
            case "redirected_statement":
                self.visit_redirected(node, enclosing, depth)
            case "variable_assignment":
                self.visit_assignment(node, enclosing, depth)
            case "pipeline":
                self.visit_pipeline(node.named_children, enclosing, depth)
            case "for_statement":
                self.visit_for_loop(node, enclosing, depth)
            case "c_style_for_statement":
                self.visit_repeated(
                    node.named_children, count_arithmetic_loop(_get_source(node)[:200]), enclosing, depth
                )
            case "while_statement":
                is_line_reader = re.match(r"while (?:IFS=\S* )?read [^|;\n]*[;\n]\s*do\b", _get_source(node)[:200])
                self.visit_repeated(
                    node.named_children, enclosing.input_count if is_line_reader else None, enclosing, depth
                )
            case "list":
                self.visit_list(_flatten_list(node), enclosing, depth)
            case "function_definition" if not self.is_literal:
                body = node.child_by_field_name("body") or node.named_children[-1]
                self.define_function(_get_source(node.named_children[0]), body, enclosing, depth)
            case "unset_command" if not self.is_literal:
                for child in node.named_children:
                    if function := self.functions.get(self.expand_word(child, depth)):
                        function.is_shadowing = False
            case kind:
                is_branch = kind in ("if_statement", "case_statement")
                self.branch_depth += is_branch
                for child in node.named_children:
                    self.visit_node(child, enclosing, depth)
                self.branch_depth -= is_branch

    def visit_assignment(self, node: Node, enclosing: Command, depth: int) -> None:
        name, value = self.parse_assignment(node, depth - 1)
        previous = node.prev_sibling
        is_conditional = self.branch_depth or enclosing.needs_success or (previous and previous.type == "||")
        is_uncertain = (is_conditional and self.variables.get(name, value) != value) or node.children[1].type == "+="
        self.set_variable(name, f"${name}" if is_uncertain and not self.is_literal else value)

    def visit_repeated(self, nodes: list[Node], count: int | None, enclosing: Command, depth: int) -> None:
        """Visit a loop body once. If it reassigns a variable, later iterations may differ, so the count is unknown."""
        variables, start = self.variables, len(self.commands)
        inner = enclosing._replace(repeat_count=multiply_counts(enclosing.repeat_count, count), input_count=None)
        for node in nodes:
            self.visit_node(node, inner, depth)
        changed = [name for name, value in variables.items() if self.variables.get(name) != value]
        if any(variables[name] in command.words for name in changed for command in self.commands[start:]):
            self.commands[start:] = [command._replace(repeat_count=None) for command in self.commands[start:]]

    def define_function(self, name: str, body: Node, enclosing: Command, depth: int, *, is_alias: bool = False) -> None:
        start, variables = len(self.commands), self.variables
        self.variables = _remove_arguments(variables)
        self.visit_node(body, enclosing, depth)
        self.variables = variables
        self.functions[name] = _Function(body, range(start, len(self.commands)), is_alias=is_alias)
        self.definitions.append(self.functions[name])

    def call_function(self, function: _Function, command: Command, depth: int) -> None:
        function.is_called = True
        if function.is_running or self.remaining_iterations <= 0:
            function.is_unbounded = True
            return
        self.remaining_iterations -= 1
        outer = self.variables
        self.variables = _bind_arguments(command.env, command.words[1:])
        function.is_running = True
        self.visit_node(function.body, command._replace(words=(), env={}), depth + 1)
        function.is_running = False
        self.variables = outer | {name: value for name, value in self.variables.items() if name[:1].isidentifier()}

    def flatten_subtree(self, root: Node) -> None:
        stack = [root]
        while stack:
            node = stack.pop()
            stack += reversed(node.named_children)
            if node.type == "command":
                short_nodes = (child for child in node.named_children if child.end_byte - child.start_byte < 1024)
                words = tuple(_get_source(child).strip("'\"") for child in short_nodes)
                self.commands.append(Command(words, {}, repeat_count=None))

    def set_variable(self, name: str, value: str) -> None:
        if len(value) <= MAX_VALUE_LENGTH and (name in self.variables or len(self.variables) < MAX_VARIABLES):
            self.variables = {**self.variables, name: value}
        else:
            self.variables = {key: old for key, old in self.variables.items() if key != name}

    def parse_assignment(self, node: Node, depth: int) -> tuple[str, str]:
        value = node.child_by_field_name("value")
        if value and value.type == "array" and not self.is_literal:
            items = (word for item in value.named_children for word in self.expand_fields(item, depth + 1))
            return f"{_get_source(node.children[0])}[@]", "\0".join(items)
        return _get_source(node.children[0]), self.expand_word(value, depth + 1) if value else ""

    def visit_for_loop(self, node: Node, enclosing: Command, depth: int) -> None:
        variable, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        value_nodes = node.children_by_field_name("value")
        if self.is_literal:
            values = [self.expand_word(value, depth) for value in value_nodes]
        else:
            values = [word for value in value_nodes for word in self.expand_fields(value, depth)]
        if not variable or not body:
            return
        dynamic_characters = "$`*{" if self.is_literal else "$`*{?["
        is_menu = node.children[0].type == "select" and not self.is_literal
        if (
            not is_menu
            and 0 < len(values) <= self.remaining_iterations
            and set(dynamic_characters).isdisjoint("".join(values))
        ):
            self.remaining_iterations -= len(values)
            for value in values:
                self.set_variable(_get_source(variable), value)
                self.visit_node(body, enclosing, depth)
        else:
            self.set_variable(_get_source(variable), f"$({' '.join(values)})")
            self.visit_repeated([body], None if is_menu else count_loop_values(values), enclosing, depth)

    def visit_pipeline(self, stages: list[Node], enclosing: Command, depth: int, last: Command | None = None) -> None:
        """`last` is the context of the final stage, if it has redirections."""
        is_filtered = not all(f"{_get_source(stage)[:9]}\n".startswith(_PASS_THROUGH_FILTERS) for stage in stages[1:])
        is_captured = enclosing.is_captured or is_filtered or bool(last and last.redirects)
        stage_input = enclosing
        for stage in stages:
            if stage is not stages[-1]:
                context = stage_input._replace(redirects=(), is_captured=is_captured)
            elif last:
                context = last._replace(
                    stdin=last.stdin or stage_input.stdin, is_piped=True, input_count=stage_input.input_count
                )
            else:
                context = stage_input
            start = len(self.commands)
            self.visit_node(stage, context, depth)
            input_count = count_output_items(self.commands[-1]) if len(self.commands) == start + 1 else None
            stage_input = enclosing._replace(stdin=self.get_static_output(), is_piped=True, input_count=input_count)

    def get_static_output(self) -> str | None:
        """Return the output of the last command if the line determines it."""
        last = self.commands[-1] if self.commands else Command((), {})
        if last.program == "echo" or (last.program == "printf" and len(last.words) == 2):
            return " ".join(word for word in last.words[1:] if word not in ("-n", "-e"))
        if last.words[:2] in (("printf", "%s"), ("printf", "%s\\n")) and not self.is_literal:
            return "\n".join(last.words[2:])
        return last.stdin if last.words == ("cat",) else None

    def visit_redirected(self, node: Node, enclosing: Command, depth: int) -> None:
        body = node.child_by_field_name("body")
        inner, trailing_nodes = enclosing, []
        for redirect in node.named_children:
            if redirect.type in _REDIRECTS:
                inner = self.apply_redirect(redirect, inner, depth)
            if redirect.type == "heredoc_redirect":  # The rest of its line is parsed as its children.
                trailing_nodes += redirect.children_by_field_name("right")
                trailing_nodes += [child for child in redirect.named_children if child.type == "pipeline"]
        if body is None:
            self.commands.append(inner)
        elif body.type == "pipeline":  # The grammar attaches the last command's redirections to the whole body.
            self.visit_pipeline(body.named_children, enclosing, depth, inner)
        elif body.type == "list":
            *first, last = _flatten_list(body)
            self.visit_list(first, enclosing, depth)
            self.visit_node(last, _apply_list_operator(last, inner._replace(is_piped=False)), depth)
        else:
            self.visit_node(body, inner, depth)
        for part in trailing_nodes:
            self.visit_node(
                part,
                enclosing._replace(stdin=self.get_static_output()) if part.type == "pipeline" else enclosing,
                depth,
            )

    def visit_list(self, nodes: list[Node], enclosing: Command, depth: int) -> None:
        for node in nodes:
            self.visit_node(node, _apply_list_operator(node, enclosing), depth)

    def apply_redirect(self, node: Node, enclosing: Command, depth: int) -> Command:
        if node.type == "herestring_redirect":
            return enclosing._replace(stdin="".join(self.expand_word(child, depth) for child in node.named_children))
        if node.type == "heredoc_redirect":
            for child in node.named_children:
                if child.type == "heredoc_body":
                    enclosing = enclosing._replace(stdin=self.expand_string(child, depth))
                elif child.type == "file_redirect":
                    enclosing = self.apply_redirect(child, enclosing, depth)
            return enclosing
        # Words after the target are arguments: `pay > log --amount 5`.
        target, *words = [self.expand_word(child, depth) for child in node.children_by_field_name("destination")] or [
            ""
        ]
        operator = "".join(
            _get_source(child) for child in node.children if child.type == "file_descriptor" or not child.is_named
        )
        return enclosing._replace(
            words=(*enclosing.words, *words), redirects=(*enclosing.redirects, (operator, target))
        )

    def visit_command(self, node: Node, enclosing: Command, depth: int) -> None:
        words: list[str] = []
        env = {}
        for child in node.named_children:
            if child.type == "variable_assignment" and not words:
                name, value = self.parse_assignment(child, depth)
                env[name] = value
            elif child.type in _REDIRECTS:
                enclosing = self.apply_redirect(child, enclosing, depth)
            elif child.type == "subshell":
                self.visit_node(child, enclosing, depth)
            else:
                words += self.expand_fields(child, depth)
        env = {**self.variables, **enclosing.env, **env} if env or enclosing.env else self.variables
        self.add_command(enclosing._replace(words=(*words, *enclosing.words), env=env), depth)

    def add_command(self, command: Command, depth: int) -> None:
        for inner in expand_wrappers(command, is_literal=self.is_literal):
            if inner.program in _STATEFUL_BUILTINS and not self.is_literal and depth < MAX_DEPTH:
                self.apply_builtin(inner, depth)
            if function := self.find_function(inner, inner.wrappers[len(command.wrappers) :]):
                self.call_function(function, inner, depth)
                if function.is_shadowing or (function.is_alias and self.is_expanding_alias()):
                    continue
            if depth < MAX_DEPTH and (line := get_nested_line(inner) or self.find_written_script(inner)):
                self.visit_nested_line(line, inner, depth + 1)
            elif not (inner.program in ("alias", "trap") and not self.is_literal and depth < MAX_DEPTH):
                self.commands.append(inner)
                self.record_written_files(inner)

    def find_function(self, command: Command, wrappers: tuple[str, ...]) -> _Function | None:
        """A wrapper such as `command` or `sudo` runs the program, and an alias is not expanded within itself."""
        function = self.functions.get(command.words[0]) if command.words else None
        if function is None or function.is_alias:
            return None if function and function.is_running else function
        return function if wrappers in ((), ("time",)) else None

    def is_expanding_alias(self) -> bool:
        return any(function.is_alias and function.is_running for function in self.functions.values())

    def apply_builtin(self, command: Command, depth: int) -> None:
        arguments, context = command.words[1:], command._replace(words=(), stdin=None)
        is_conditional = self.branch_depth or command.needs_success or command.repeat_count != 1
        match command.program:
            case "read":
                self.variables = {name: value for name, value in self.variables.items() if name not in arguments}
            case "alias":
                for name, _, value in (word.partition("=") for word in arguments[:MAX_VARIABLES] if "=" in word):
                    self.define_function(name, _parse_syntax_tree(f'{value} "$@"'), context, depth + 1, is_alias=True)
            case "trap" if len(arguments := arguments[arguments[:1] == ("--",) :]) > 1:
                count = command.repeat_count if arguments[1:] in (("EXIT",), ("0",)) else None
                self.visit_line(arguments[0], context._replace(repeat_count=count), depth + 1)
            case "set" if "--" in arguments and not is_conditional:
                self.variables = _bind_arguments(self.variables, arguments[arguments.index("--") + 1 :])
            case "shift" if not arguments and not is_conditional and "@" in self.variables:
                self.variables = _bind_arguments(self.variables, self.variables["@"].split("\0")[1:])
            case "set" if "--" not in arguments and "".join(arguments).startswith(("-", "+")):
                pass  # Shell options.
            case "set" | "shift":
                self.variables = _remove_arguments(self.variables)

    def visit_nested_line(self, line: str, command: Command, depth: int) -> None:
        """Visit the script of `eval`, `source` or a child shell, whose arguments and functions are its own."""
        outer, definition_count = self.variables, len(self.definitions)
        is_child = command.program not in ("eval", "source", ".") and not self.is_literal
        if is_child:
            operands = tuple(dropwhile(lambda word: word[:1] == "-", command.words[command.program in SHELLS :]))
            name, *arguments = (
                command.words[command.words.index(line) + 1 :] if line in command.words else operands
            ) or ("",)
            self.variables = _bind_arguments(outer, arguments) | {"0": name} if name else _remove_arguments(outer)
        wrappers = (*command.wrappers, command.program)
        self.visit_line(line, command._replace(words=(), stdin=None, wrappers=wrappers), depth)
        if is_child:
            self.variables = outer
            for function in self.definitions[definition_count:]:
                function.is_shadowing = False

    def record_written_files(self, command: Command) -> None:
        targets = [target for operator, target in command.redirects if operator in (">", ">>")]
        content = command.stdin if command.program == "tee" else self.get_static_output() if targets else None
        for target in (*targets, *command.words[1:]) if command.program == "tee" else targets:
            if content and not self.is_literal and len(self.files) < MAX_VARIABLES:
                name = target.rpartition("/")[2]
                self.files[name] = f"{self.files.get(name, '')}\n{content}"[-MAX_VALUE_LENGTH:]

    def find_written_script(self, command: Command) -> str | None:
        """Return the content of the shell script that `command` runs, if this line wrote it."""
        has_interpreter = command.program in SHELLS or command.program in ("source", ".")
        path = next((word for word in command.words[has_interpreter:] if word[:1] != "-"), "")
        content = self.files.get(path.rpartition("/")[2]) if has_interpreter or "/" in path else None
        if content is None or re.match(r"\s*#!.*(?:python|node|ruby|perl)", content):
            return None
        self.remaining_iterations -= 1
        return content if self.remaining_iterations >= 0 else self.files.pop(path.rpartition("/")[2])

    def expand_fields(self, node: Node, depth: int) -> list[str]:
        """Expand `node`, and split it at whitespace if it is an unquoted expansion."""
        word, source = self.expand_word(node, depth), _get_source(node)
        is_split = source.startswith("$") and "'" not in source and "$" not in word and "`" not in word
        if source == '"$@"' and not word:
            return []
        return word.replace("\0", " ").split() if is_split else word.split("\0") if "@" in source else [word]

    def expand_word(self, node: Node, depth: int) -> str:
        kind = node.type
        if kind in ("word", "number"):
            return _remove_escapes(_get_source(node), ".")
        if kind == "raw_string":
            return _get_source(node)[1:-1]
        if kind == "ansi_c_string":
            return _remove_escapes(_get_source(node)[2:-1].replace("\\n", "\n"), ".")
        if depth > MAX_DEPTH:
            self.flatten_subtree(node)
            return "$(...)"
        if kind == "string":
            return self.expand_string(node, depth)[1:-1]
        if kind in ("concatenation", "command_name"):
            return "".join(self.expand_word(child, depth + 1) for child in node.children)
        text = _get_source(node)
        if kind in ("simple_expansion", "expansion") and (name := text.lstrip().strip("${}")) in self.variables:
            return text[: text.index("$")] + self.variables[name]
        if kind == "simple_expansion" and text.lstrip()[1:2].isdigit():
            return text.replace("$", "${", 1) + "}"  # `$5.00` is the fifth argument followed by ".00".
        command_count, repeat_count = len(self.commands), self.repeat_count
        self.visit_node(node, Command((), {}, repeat_count=repeat_count, is_captured=True), depth + 1)
        self.repeat_count = repeat_count
        is_single_command = kind in _SUBSTITUTIONS and len(self.commands) == command_count + 1
        return (self.get_static_output() or text).rstrip("\n") if is_single_command else text

    def expand_string(self, node: Node, depth: int) -> str:
        """Expand a double-quoted string or a here-document."""
        source, parts, offset = node.text or b"", [], 0
        for child in node.named_children:
            if child.type not in ("string_content", "heredoc_content"):
                literal = source[offset : child.start_byte - node.start_byte].decode(errors="replace")
                parts += [_remove_escapes(literal, '["$`\\\\]'), self.expand_word(child, depth + 1)]
                offset = child.end_byte - node.start_byte
        rest = source[offset:].decode(errors="replace")
        return "".join(parts) + (_remove_escapes(rest, '["$`\\\\]') if node.type == "string" else rest)


def _remove_arguments(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not name.isdigit() and name not in "@*"}


def _bind_arguments(variables: dict[str, str], arguments: Sequence[str]) -> dict[str, str]:
    positional = {str(index): word for index, word in enumerate(arguments[:9], 1)}
    return _remove_arguments(variables) | positional | {"@": "\0".join(arguments), "*": " ".join(arguments)}


def _apply_list_operator(node: Node, enclosing: Command) -> Command:
    operator = node.prev_sibling
    return enclosing._replace(needs_success=True) if operator and operator.type == "&&" else enclosing


def _flatten_list(node: Node) -> list[Node]:
    """Return the operands of `a && b || c` iteratively, because the grammar nests them without bound."""
    parts: list[Node] = []
    while node.type == "list" and node.named_children:
        node, *rest = node.named_children
        parts += reversed(rest)
    return [node, *reversed(parts)]
