"""All the Python of docs/python.md, as one program that uses every library."""

from package_support import manual, with_tpch


def test_the_manual(ray_cluster, spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(with_tpch(tmp_path))
    names = {}
    exec(manual(), names)
    names["fx"].close()
    printed = capsys.readouterr().out.splitlines()
    assert "25" in printed and "1000" in printed
