"""Stands in for a disk that is nearly full, which only root could make."""

import os


def pretend_free_space(monkeypatch, megabytes):
    blocks = megabytes * 256
    disk = os.statvfs_result((4096, 4096, 10**9, blocks, blocks, 10**6, 10**6, 10**6, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
