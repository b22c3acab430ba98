from tests.stress.crashing_server import CRASH_POINTS
from tests.stress.server_kills import kill_servers
from tests.support.postgres import find_postgres_directory
from tests.support.requirements import require_available


def test_killed_server_loses_no_payment_and_respects_budget(tmp_path):
    require_available(find_postgres_directory(), "PostgreSQL's initdb and postgres")
    assert kill_servers(tmp_path, len(CRASH_POINTS)) > 0
