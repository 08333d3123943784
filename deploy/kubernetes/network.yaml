apiVersion: v1
kind: Namespace
metadata:
  name: dsemiboost
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Whoever reaches the scheduler can run code on the workers, so only these pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: own-pods-only
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
