# All of Warren on one x86-64 Linux machine with cgroup v2, with MinIO as the store.
# Everything listens on the machine's loopback. See docs/cluster/deployment.md.
name: warren

x-warren: &warren
  image: warren
  pull_policy: never
  network_mode: host
  restart: unless-stopped
  ulimits: { nofile: 1048576 }

# Shared, so that hostd and the VMMs see the storage server's mount, and a new hostd the old one's.
x-host-data: &host-data
  type: bind
  source: /var/lib/warren-host
  target: /var/lib/warren-host
  bind: { propagation: rshared, create_host_path: true }

x-password: &password ${MINIO_PASSWORD:?choose a password of 8 characters or more}

services:
  minio:
    image: ${MINIO_IMAGE:-minio/minio:RELEASE.2025-01-20T14-49-07Z}
    # A directory at the top of its one drive is a bucket.
    entrypoint: [sh, -c, "mkdir -p /data/warren && exec minio server /data"]
    environment:
      MINIO_BROWSER: "off"
      MINIO_ROOT_USER: warren
      MINIO_ROOT_PASSWORD: *password
    ports: ["127.0.0.1:9000:9000"]
    volumes: [store:/data]
    restart: unless-stopped

  setup:
    <<: *warren
    build: { context: ../.., dockerfile: examples/docker/Dockerfile }
    command: [warren, setup]
    privileged: true
    volumes: [assets:/var/cache/warren]
    restart: "no"

  server:
    <<: *warren
    command: [warren, server]
    user: "65532:65532"
    cap_drop: [ALL]
    environment:
      WARREN_DATA_DIR: /var/lib/warren-server
    volumes: [server:/var/lib/warren-server]

  # It serves every running sandbox's memory and disk. Before it stops or restarts, run:
  #   docker compose exec hostd warren-hostd pause
  volumes:
    <<: *warren
    command: [warren-hostd, volumes]
    privileged: true
    pid: host
    oom_score_adj: -900
    environment:
      AWS_ENDPOINT_URL: http://127.0.0.1:9000
      AWS_REGION: us-east-1
      AWS_ACCESS_KEY_ID: warren
      AWS_SECRET_ACCESS_KEY: *password
    volumes:
      - *host-data
      - assets:/var/cache/warren:ro
    depends_on: [minio]

  hostd:
    <<: *warren
    command: [warren-hostd]
    privileged: true
    # VMMs outlive this container only outside its PID namespace and its cgroup.
    pid: host
    cgroup: host
    environment:
      WARREN_CGROUP_PARENT: /warren
      WARREN_JOIN_TOKEN_FILE: /var/lib/warren-server/join.token
      WARREN_STORE: s3://warren/store
      WARREN_VMM: ${WARREN_VMM:-auto} # qemu, on a machine without KVM
    volumes:
      - *host-data
      - assets:/var/cache/warren
      - server:/var/lib/warren-server:ro
      - /run/warren:/run/warren
      - /dev:/dev # for loop devices that are made later
    depends_on:
      setup: { condition: service_completed_successfully }
      server: { condition: service_started }
      volumes: { condition: service_started }

volumes:
  assets:
  server:
  store:
