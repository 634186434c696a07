# Sandboxes keep running while this pod is replaced, and the next one adopts them. That needs cgroup v2:
# on v1 the runtime still finds the VMMs in the container's other cgroups, and kills them.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hostd
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: warren-hostd }
  template:
    metadata:
      labels: { app.kubernetes.io/name: warren-hostd }
    spec:
      nodeSelector: { warren/host: "true", kubernetes.io/arch: amd64 }
      tolerations: [{ key: warren/host, operator: Exists }]
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A pod's own namespaces would end with it, and take the VMMs and their links along.
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      initContainers:
        - name: setup
          image: warren
          command: [warren, setup]
          envFrom: [{ configMapRef: { name: warren-host } }]
          securityContext: { privileged: true }
          volumeMounts:
            - { name: assets, mountPath: /var/cache/warren }
      containers:
        - name: hostd
          image: warren
          command: [warren-hostd]
          envFrom: [{ configMapRef: { name: warren-host } }]
          env:
            - { name: HOST_IP, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
            - { name: WARREN_LISTEN, value: "$(HOST_IP):8002" }
            - { name: WARREN_METRICS_LISTEN, value: "$(HOST_IP):9101" }
            - name: WARREN_SERVER
              value: server-0.nodes.warren.svc:8001,server-1.nodes.warren.svc:8001,server-2.nodes.warren.svc:8001
            - { name: WARREN_JOIN_TOKEN_FILE, value: /etc/warren/tokens/host }
            # Outside the pod's cgroup, which the kubelet empties.
            - { name: WARREN_CGROUP_PARENT, value: /warren }
          readinessProbe:
            httpGet: { path: /readyz, port: 9101 }
          securityContext: { privileged: true }
          volumeMounts:
            # It receives the storage server's mount, and leaves its own for the next hostd.
            - { name: data, mountPath: /var/lib/warren-host, mountPropagation: Bidirectional }
            - { name: assets, mountPath: /var/cache/warren }
            - { name: slots, mountPath: /run/warren }
            - { name: cgroups, mountPath: /sys/fs/cgroup }
            - { name: devices, mountPath: /dev } # for loop devices that are made later
            - { name: tokens, mountPath: /etc/warren/tokens, readOnly: true }
          terminationMessagePath: /tmp/termination-log # the default is in the node's /dev
      volumes:
        - { name: data, hostPath: { path: /var/lib/warren-host, type: DirectoryOrCreate } }
        - { name: assets, hostPath: { path: /var/cache/warren, type: DirectoryOrCreate } }
        - { name: slots, hostPath: { path: /run/warren, type: DirectoryOrCreate } }
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup, type: Directory } }
        - { name: devices, hostPath: { path: /dev, type: Directory } }
        - name: tokens
          secret: { secretName: warren-tokens, items: [{ key: host, path: host }] }
