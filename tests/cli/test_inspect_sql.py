import pytest

from ..sources.sql.conftest import mariadb, mariadb_port  # noqa: F401
from .command import inspected, run_its_code

pytestmark = pytest.mark.filterwarnings("ignore::dali_adapt.LoaderWarning")


def test_a_sqlalchemy_url_and_its_password(mariadb, capsys):  # noqa: F811
    mariadb.run(
        "CREATE TABLE `my.sales` (id INT PRIMARY KEY, x DOUBLE, y DECIMAL(5, 2), word TEXT)"
    )
    mariadb.run("INSERT INTO `my.sales` SELECT seq, seq / 2, 1.5, 'w' FROM seq_1_to_1234")
    mariadb.run("CREATE VIEW few AS SELECT id FROM `my.sales` WHERE id < 4")
    printed = inspected(capsys, mariadb.address)
    assert all(words in printed for words in ("1,234", "DECIMAL(5, 2)", "key", "few"))
    names = run_its_code(printed)
    assert len(names["source"]) == 1234 and names["source"][2][0].tolist() == [1.5, 1.5]
    assert "password" not in printed

    mariadb.run("GRANT SELECT ON few TO inspector@'127.0.0.1' IDENTIFIED BY 'hunter2'")
    printed = inspected(
        capsys, mariadb.address.replace("root@", "inspector:hunter2@"), "--query", "few"
    )
    assert "hunter2" not in printed and "put it into the URL" in printed
    assert len(run_its_code(printed.replace("inspector@", "inspector:hunter2@"))["source"]) == 3


def test_a_libpq_string(cluster, capsys):
    text = f"host=127.0.0.1 port={cluster.port} user=postgres password=hunter2"
    printed = inspected(capsys, text, "--query", "SELECT 7 AS n")
    assert "hunter2" not in printed and "PGPASSWORD" in printed
    assert run_its_code(printed)["batch"][0].tolist() == [7]
    plain = text.removesuffix(" password=hunter2")
    assert "PGPASSWORD" not in inspected(capsys, plain, "--query", "SELECT 7 AS n")
