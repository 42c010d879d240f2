apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: lamps
webhooks:
  - name: check.lamps.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig:
      url: https://127.0.0.1:1/check
    rules:
      - {apiGroups: [lamps.example.com], apiVersions: [v1], resources: [lamps], operations: [CREATE]}
---
apiVersion: lamps.example.com/v1
kind: Lamp
metadata:
  name: porch
  namespace: lamps
  finalizers: [lamps.example.com/switch-off]
spec:
  watts: 40
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
  namespace: lamps
spec:
  selector:
    matchLabels: {app: lamps}
  template:
    metadata:
      labels: {app: lamps}
    spec:
      containers:
        - name: controller
          image: registry.example.com/lamps:1.0
          resources:
            requests: {cpu: 0.5}
      volumes:
        - name: cert
          secret: {secretName: cert, defaultMode: 0400}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lamps
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: lamps}
subjects:
  - {kind: ServiceAccount, name: default, namespace: lamps}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lamps
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  namespace: lamps
data:
  dusk: "19:00"
---
# The controller fills this Secret by itself.
apiVersion: v1
kind: Secret
metadata:
  name: cert
  namespace: lamps
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: lamps.lamps.example.com
spec:
  group: lamps.example.com
  names: {kind: Lamp, plural: lamps}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                watts: {type: integer}
---
apiVersion: v1
kind: Namespace
metadata:
  name: lamps
