# docs/cluster/deployment.md has the steps, and the Secrets that they make.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warren
resources: [namespace.yaml, server.yaml, hostd.yaml, volumes.yaml]

# The image of examples/docker/Dockerfile, where you pushed it.
images:
  - { name: warren, newName: registry.example/warren, newTag: 0.1.0 }

configMapGenerator:
  - name: warren-host
    literals:
      - WARREN_STORE=s3://your-bucket/warren
      - WARREN_CACHE_SIZE=100GiB
      # It must overlap neither the nodes' range, the pods' nor the services'.
      - WARREN_SANDBOX_NET=10.213.0.0/16
      # On nodes without KVM. The emulator is slow, and is not a security boundary.
      # - WARREN_VMM=qemu
      # Without this, guests can look up the names of the cluster's services.
      # - WARREN_DNS=192.0.2.53
