"""Scatter-adds into small tables, where many terms meet at each element."""

import torch
from workload import Bench, Workload, suite_of


def confusion_matrix(b: Bench) -> Workload:
    def fn(labels, guesses):
        cells = (labels * 19 + guesses).flatten()
        return cells.new_zeros(19 * 19).index_add(0, cells, torch.ones_like(cells))

    shape = b.pick(16, 2), 512, 1024
    return Workload(fn, (b.randint(19, *shape), b.randint(19, *shape)))


def activation_histogram(b: Bench) -> Workload:
    x = b.randn(b.pick(4096, 512), 4096, dtype=torch.float32)
    return Workload(lambda x: x.histc(2048, -16, 16), (x,), slack=1e-2)


def calibration_bins(b: Bench) -> Workload:
    def fn(bins, errors):
        return errors.new_zeros(15).index_add(0, bins, errors.abs())

    count = b.pick(1 << 23, 1 << 20)
    return Workload(fn, (b.randint(15, count), b.randn(count, dtype=torch.float32)))


def centroid_sums(b: Bench) -> Workload:
    def fn(nearest, points):
        return points.new_zeros(64, 128).index_add(0, nearest, points)

    count = b.pick(1 << 19, 1 << 15)
    return Workload(fn, (b.randint(64, count), b.randn(count, 128, dtype=torch.float32)))


def position_buckets(b: Bench) -> Workload:
    side = b.pick(1024, 256)
    args = b.randn(32, 12, dtype=torch.float32), b.randint(32, side, side)
    return Workload(lambda table, buckets: table[buckets].permute(2, 0, 1).contiguous(), args)


SUITE = suite_of(
    (confusion_matrix, activation_histogram, calibration_bins, centroid_sums), (position_buckets,)
)
