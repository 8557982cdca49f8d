from gpu_worker import host


def test_a_containers_limits_bound_memory_and_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    assert host.free_memory() > 1000
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert (host.free_memory(), host.usable_cores()) == (700, 1)


def test_a_cache_that_cannot_be_made_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert host.cache_folder("a/b") == tmp_path / "chairlift/a/b"
    (tmp_path / "chairlift/file").touch()
    assert host.cache_folder("file/b") is None
