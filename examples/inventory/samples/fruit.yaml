apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: apples.fruit.example.com
spec:
  group: fruit.example.com
  names:
    kind: Apple
    plural: apples
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
---
apiVersion: fruit.example.com/v1
kind: Apple
metadata:
  name: red
---
apiVersion: fruit.example.com/v1
kind: Apple
metadata:
  name: green
