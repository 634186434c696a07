# Prepares one machine, takes a snapshot, and runs each job of the matrix in its own copy, with the files
# and the running processes as they were. Copy it into .github/workflows, and put your own commands in.
#
# The runners need `warren` on PATH and a route to the API. They need neither KVM nor root.
name: Test from one snapshot

on: push

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  WARREN_ENDPOINT: ${{ vars.WARREN_ENDPOINT }}
  WARREN_API_KEY: ${{ secrets.WARREN_API_KEY }}

jobs:
  prepare:
    runs-on: self-hosted
    outputs:
      snapshot: ${{ steps.snapshot.outputs.id }}
    steps:
      - uses: actions/checkout@v5
      - id: snapshot
        run: |
          sandbox=$(warren start base --detach --timeout 30m)
          trap 'warren delete "$sandbox"' EXIT
          git archive HEAD | warren exec --cwd /code "$sandbox" tar -x
          warren exec --cwd /code "$sandbox" ./ci/prepare.sh
          snapshot=$(warren snapshot create "$sandbox")
          echo "id=$snapshot" >> "$GITHUB_OUTPUT"

  test:
    needs: prepare
    runs-on: self-hosted
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    env:
      SNAPSHOT: ${{ needs.prepare.outputs.snapshot }}
      SHARD: ${{ matrix.shard }}
    steps:
      # The timeout removes the sandbox if the runner dies.
      - run: |
          sandbox=$(warren start "$SNAPSHOT" --detach --timeout 1h)
          trap 'warren delete "$sandbox"' EXIT
          warren exec --cwd /code "$sandbox" ./ci/test.sh "$SHARD"

  # After a failure the snapshot stays: to re-run the job, or to look around with `warren start`.
  clean:
    needs: [prepare, test]
    runs-on: self-hosted
    env:
      SNAPSHOT: ${{ needs.prepare.outputs.snapshot }}
    steps:
      - run: warren snapshot delete "$SNAPSHOT"
