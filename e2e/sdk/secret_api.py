"""Uses E2B's secrets, and the network options that go with them. It runs nothing in a sandbox."""

from collections.abc import Callable

from e2b import Sandbox, Secret
from e2b.exceptions import SandboxException, SecretException, SecretNotFoundException


def refused(kind: type[Exception], words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing was refused with {words!r}")


made = Secret.create("Py-Key", "hush-1", {"owner": "ann"})
assert (made.name, made.version, made.metadata) == ("py-key", 1, {"owner": "ann"}), made
assert Secret.fill(made) == Secret.fill("py-key") == "${e2b.secrets.py-key}"
refused(SecretException, "exists already", lambda: Secret.create("py-key", "hush"))
changed = Secret.update(made.secret_id, "hush-2")
assert (changed.version, changed.metadata) == (2, {"owner": "ann"}), changed
assert Secret.update("py-key", "hush-3", {}).metadata == {}
assert Secret.get_info("PY-KEY").version == 3
assert Secret.get_info("py-key", include_placeholder=False).placeholder is None
random = Secret.create("py-random", "hush", randomized_placeholder=True)
assert Secret.fill(random).startswith("${e2b.secrets.v2.")
assert Secret.fill(Secret.get_info("py-random")) == Secret.fill(random)

pages, names = Secret.list(limit=1), []
while pages.has_next:
    names.append([secret.name for secret in pages.next_items()])
assert names == [["py-key"], ["py-random"]], names

headers = {"Authorization": f"Bearer {Secret.fill(made)}"}
sandbox = Sandbox.create(
    network={
        "allow_out": lambda ctx: list(ctx.rules.keys()),
        "deny_out": lambda ctx: [ctx.all_traffic],
        "rules": {"api.test": [{"transform": {"headers": {**headers, "X-Random": Secret.fill(random)}}}]},
        "egress_proxy": {
            "address": "proxy.test:1080",
            "username": "u",
            "password": "hush",
            "tls": {"server_name": "p.test"},
        },
    }
)
network = sandbox.get_info().network
assert network is not None
assert network["rules"] == {"api.test": [{"transform": {"headers": headers}}]}, network
assert network["egress_proxy"] == {"address": "proxy.test:1080", "username": "u", "tls": {"server_name": "p.test"}}, (
    network
)
sandbox.update_network({"rules": {"*.other.test": [{"transform": {"headers": headers}}]}})
network = sandbox.get_info().network
assert network is not None and list(network["rules"]) == ["*.other.test"] and "egress_proxy" not in network, network
sandbox.kill()

token = Secret.iam_token(audience="a.test", token_type="JWT-SVID")
refused(SandboxException, "IAM tokens", lambda: Sandbox.create(iam={"tokens": {"aws": token}}))
assert Secret.destroy("py-key") and Secret.destroy(random.secret_id)
assert not Secret.destroy("py-key") and not Secret.exists("py-key")
refused(SecretNotFoundException, "py-key", lambda: Secret.update("py-key", "hush"))
print("done")
