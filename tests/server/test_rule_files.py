"""Rule files in a server's home apply to its agents."""

from tests.ledger.test_rule_files import CALL, RULE, get_amount, run_call


def test_agent_applies_a_rule_file_added_on_the_server(deployment_factory):
    deployment = deployment_factory()
    deployment.start_server()
    ledger = deployment.open_ledger(deployment.create_token())
    assert run_call(ledger, CALL, {"job": "j-16"}) == []
    (deployment.home / "rules").mkdir()
    (deployment.home / "rules" / "acme.toml").write_text(RULE)
    assert get_amount(run_call(ledger, CALL, {"job": "j-17"})) == [("confirmed", "12.5", "EUR")]
    assert ledger.before(CALL).verdict == "deny"
