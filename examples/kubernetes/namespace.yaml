apiVersion: v1
kind: Namespace
metadata:
  name: warren
  labels:
    pod-security.kubernetes.io/enforce: privileged # for hostd and the storage server
