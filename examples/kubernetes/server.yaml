# The API and the gateway. Any node serves any request.
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: { app.kubernetes.io/name: warren-server }
  ports: [{ name: api, port: 8000 }]
---
# A name for each node. Nodes must find each other before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: warren-server }
  ports: [{ name: cluster, port: 8001 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: warren-server }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: server
spec:
  replicas: 3
  serviceName: nodes
  # No node is ready without a majority, so none may wait for another to be.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: warren-server }
  template:
    metadata:
      labels: { app.kubernetes.io/name: warren-server }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app.kubernetes.io/name: warren-server }
      containers:
        - name: server
          image: warren
          # The first node founds the cluster only while there is no token. So if it loses its disk
          # later, it joins the others instead of founding a second cluster.
          command:
            - sh
            - -c
            - |
              trap exit TERM
              until [ -s "$WARREN_JOIN_TOKEN_FILE" ]; do
                [ "$POD" != server-0 ] || exec env -u WARREN_JOIN warren server
                echo "waiting for the Secret warren-tokens"
                sleep 5
              done
              exec warren server
          env:
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: WARREN_DATA_DIR, value: /var/lib/warren-server/data }
            - { name: WARREN_LISTEN, value: ":8000" }
            - { name: WARREN_CLUSTER_LISTEN, value: ":8001" }
            - { name: WARREN_CLUSTER_ADVERTISE, value: "$(POD).nodes.warren.svc:8001" }
            - name: WARREN_JOIN
              value: server-0.nodes.warren.svc:8001,server-1.nodes.warren.svc:8001,server-2.nodes.warren.svc:8001
            - { name: WARREN_JOIN_TOKEN_FILE, value: /etc/warren/tokens/node }
            - { name: WARREN_METRICS_LISTEN, value: ":9100" }
          ports:
            - { name: api, containerPort: 8000 }
            - { name: cluster, containerPort: 8001 }
            - { name: metrics, containerPort: 9100 }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 5
            failureThreshold: 6 # outlasts an election
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/warren-server }
            - { name: tokens, mountPath: /etc/warren/tokens, readOnly: true }
      volumes:
        - name: tokens
          secret: { secretName: warren-tokens, optional: true }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
