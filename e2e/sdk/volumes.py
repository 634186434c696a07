"""Uses a persistent volume through E2B's Python SDK, and through a sandbox's mount."""

import io
import random

from e2b import Sandbox, Volume, VolumeException, VolumeFileType
from tour import equal, raises

NAME = ' it\'s "100%" $(ü+日本) '

volume = Volume.create("From-Python")
try:
    equal([v.name for v in Volume.list()], ["From-Python"])
    data = random.Random(1).randbytes(3 << 20)
    equal(volume.make_dir("/in", mode=0o750).mode, 0o750)
    equal(volume.write_file("/in/" + NAME, io.BytesIO(data)).name, NAME)
    with raises(VolumeException):
        volume.write_file("/in/" + NAME, data)

    with Sandbox.create(volume_mounts={"/mnt/my data": volume}, allow_internet_access=False) as box:
        equal(box.get_info().volume_mounts, [{"name": "From-Python", "path": "/mnt/my data"}])
        box.commands.run("cp * ../copy && mv * moved && ln -s moved link", cwd="/mnt/my data/in")
        box.files.write("/mnt/my data/" + NAME, "from the sandbox")

    again = Volume.connect(volume.volume_id)
    equal(b"".join(again.read_file("/copy", format="stream")), data)
    equal(again.read_file(NAME), "from the sandbox")
    equal(
        [(e.path, e.type, e.target) for e in again.list("/in")],
        [("/in/link", VolumeFileType.SYMLINK, "moved"), ("/in/moved", VolumeFileType.FILE, None)],
    )
    again.remove("/in")
    equal(again.exists("/in/moved"), False)
finally:
    equal(Volume.destroy(volume.volume_id), True)
equal(Volume.destroy(volume.volume_id), False)
print("done")
