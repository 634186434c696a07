# This pod serves the memory and disk of every sandbox on its node, and pauses them when it stops. So
# it is apart from hostd, and is replaced only when you delete it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: volumes
spec:
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: { app.kubernetes.io/name: warren-volumes }
  template:
    metadata:
      labels: { app.kubernetes.io/name: warren-volumes }
    spec:
      nodeSelector: { warren/host: "true", kubernetes.io/arch: amd64 }
      tolerations: [{ key: warren/host, operator: Exists }]
      priorityClassName: system-node-critical # never evicted, and the last to be killed for memory
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      terminationGracePeriodSeconds: 900 # for the pause and its uploads
      containers:
        - name: volumes
          image: warren
          command: [warren-hostd, volumes]
          lifecycle:
            preStop: { exec: { command: [warren-hostd, pause] } } # it needs the hostd pod
          envFrom: [{ secretRef: { name: warren-store } }] # the AWS_* variables
          securityContext: { privileged: true }
          volumeMounts:
            # Its FUSE mount must reach the node, and from there hostd and the VMMs.
            - { name: data, mountPath: /var/lib/warren-host, mountPropagation: Bidirectional }
            - { name: assets, mountPath: /var/cache/warren, readOnly: true }
      volumes:
        - { name: data, hostPath: { path: /var/lib/warren-host, type: DirectoryOrCreate } }
        - { name: assets, hostPath: { path: /var/cache/warren, type: DirectoryOrCreate } }
