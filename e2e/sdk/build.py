"""Builds a template with E2B's builder. The arguments are a context and a BusyBox image."""

import sys

from e2b import LogEntry, Sandbox, Template, wait_for_file


def main(context: str, image: str) -> None:
    template = (
        Template(file_context_path=context)
        .from_image(image)
        .set_envs({"WORD": "built"})
        .set_workdir("/app")
        .copy("src/**/*.txt", "text/")
        .run_cmd('echo "$WORD by $(id -un)" > made; echo from a step')
        .set_start_cmd('echo "$WORD" > started; exec sleep 1000', wait_for_file("/app/started"))
    )
    log: list[LogEntry] = []
    build = Template.build(template, "from-sdk:v1", cpu_count=1, memory_mb=256, on_build_logs=log.append)
    lines = [entry.message for entry in log]
    assert lines.count("from a step") == 1, lines
    assert any("could not be installed" in line for line in lines), lines

    assert Template.assign_tags("from-sdk:v1", "stable").build_id == build.build_id
    assert [tag.tag for tag in Template.get_tags("from-sdk")] == ["stable", "v1"]
    assert Template.exists("from-sdk") and not Template.exists("absent")
    (listed,) = [t for t in Template.list().next_items() if t.template_id == build.template_id]
    assert (listed.build_id, listed.cpu_count, listed.memory_mb) == (build.build_id, 1, 256), listed
    assert [b.tags for b in Template.list_builds("from-sdk").next_items()] == [["stable", "v1"]]
    assert Template.get_info("from-sdk").default_build is None

    with Sandbox.create("from-sdk:stable") as sandbox:
        script = 'cat made started text/a.txt text/deep/b.txt; echo " [$WORD]" text/*'
        out = sandbox.commands.run(script).stdout
        assert out == "built by user\nbuilt\nAB [] text/a.txt text/deep\n", out
        assert sandbox.files.get_info("/app/text/deep/b.txt").owner == "user"
    print("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
