"""pay.py CLIENT URL: for each line `PAYEE_NUMBER CENTS` on stdin, pay and print `paid` or the error."""

import asyncio
import http.client
import importlib
import subprocess
import sys
from urllib.parse import urlencode

client_name, base_url = sys.argv[1:]
url, headers = f"{base_url}/v1/transfers", {"Authorization": "Bearer sk_live_Zq7madeUp4Lw9Xk2"}


def pay_with_stripe(form):
    import stripe

    stripe.api_key, stripe.api_base = "sk_live_Zq7madeUp4Lw9Xk2", base_url
    stripe.Transfer.create(**form)


def pay_with_aiohttp(form):
    import aiohttp

    async def send_request():
        async with aiohttp.ClientSession() as session, session.post(url, data=form, headers=headers) as response:
            assert response.ok, await response.text()

    asyncio.run(send_request())


def pay_with_httpx(form):
    response = importlib.import_module("httpx").post(url, data=form, headers=headers, trust_env=False)
    assert response.is_success, response.text


def pay_with_urllib3(form):
    response = importlib.import_module("urllib3").request("POST", url, fields=form, headers=headers)
    assert response.status == 200, response.data


def pay_with_http_client(form):
    connection = http.client.HTTPSConnection(base_url.removeprefix("https://"))
    connection.request("POST", "/v1/transfers", urlencode(form), headers)
    response = connection.getresponse()
    assert response.status == 200, response.read()


def pay_with_curl(form):
    process = subprocess.run(["curl", "-sS", "--fail-with-body", url, "-d", urlencode(form)], capture_output=True)
    assert process.returncode == 0, process.stdout + process.stderr


for line in sys.stdin:
    payee_number, cents = line.split()
    try:
        globals()[f"pay_with_{client_name}"](
            {"amount": cents, "currency": "usd", "destination": f"acct_{payee_number}"}
        )
        print("paid", flush=True)
    except Exception as error:
        print("error:", repr(error), flush=True)
