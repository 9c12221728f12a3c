"""Which of Google's PCI devices are TPUs, and the Blackwell cards as targets."""

import pytest
from plans import needs_compiler, with_compiler
from support import refuse, tiny

from meshrun.layout import specs
from meshrun.runtime.devices import hardware

GVNIC, NVME = ("0x0042", "0x020000"), ("0x001f", "0x010802")


def host_with(googles, root):
    for slot, (device, kind) in enumerate(googles):
        folder = root / "sys/bus/pci/devices" / str(slot)
        folder.mkdir(parents=True)
        for name, text in {"vendor": "0x1ae0", "device": device, "class": kind}.items():
            (folder / name).write_text(text + "\n")
    return hardware.inspect_host(root)


@pytest.mark.parametrize(
    ("devices", "chips"),
    [
        ([], 0),
        ([("0x0777", "0x020000"), ("0x0778", "0x088000")], 0),
        ([("0x0083", "0x000000")] * 4, 4),
        ([("0x007c", "0x000000")] * 2, 2),
        ([("0x0777", "0x120000")] * 4, 4),
        ([("0x0777", "0xff0000")], 1),
        ([("0x006f", "0x120000"), ("0x0777", "0xff0000")], 1),
    ],
    ids=["vm", "other_classes", "8i", "8t", "accelerator", "unassigned", "beside_a_listed_chip"],
)
def test_tpus_are_told_from_network_cards_and_disks(devices, chips, tmp_path):
    assert host_with([GVNIC, NVME, *devices], tmp_path).tpu_chips == chips


def test_a_host_with_an_unlisted_tpu_does_not_train_on_its_cpu(tmp_path, monkeypatch):
    chips = host_with([("0x0777", "0x120000")], tmp_path).tpu_chips
    monkeypatch.setattr(hardware, "inspect_host", lambda: hardware.Host(tpu_chips=chips))
    arguments = [word for word in tiny(tmp_path / "model") if "cpu_devices" not in word]
    assert "a TPU that the runtime cannot use" in refuse(*arguments, "--steps=1", code=3)


@pytest.mark.parametrize(
    ("name", "device_kind", "gibibytes", "teraflops"),
    [("8xB200", "NVIDIA B200", 179.1, 2250), ("RTX 5090", "NVIDIA GeForce RTX 5090", 31.8, 209.5)],
)
def test_blackwell_cards_are_known(name, device_kind, gibibytes, teraflops):
    target = specs.parse_target(name)
    assert round(target.card_memory / 2**30, 1) == gibibytes and target.has_bfloat16
    assert specs.chip_of(device_kind) is specs.chip_of(target.kind)
    assert specs.peak_flops(device_kind) == teraflops * 1e12


_COMPILE_FOR_EACH = """
import jax
from meshrun.runtime.devices import gpu_compiler
from meshrun.layout import specs
for name in specs.GPUS:
    (device,) = gpu_compiler.devices_of(specs.parse_target(name))
    there = jax.sharding.SingleDeviceSharding(device)
    x = jax.ShapeDtypeStruct((64, 64), "float32", sharding=there)
    jax.jit(lambda x: jax.nn.softmax(x @ x)).lower(x).compile(gpu_compiler.OPTIONS)
    print(name)
"""


@needs_compiler
def test_the_gpu_compiler_takes_every_card():
    assert with_compiler("-c", _COMPILE_FOR_EACH).stdout.split() == list(specs.GPUS)
