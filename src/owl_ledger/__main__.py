from owl_ledger.cli.entry import run_owl

run_owl()
