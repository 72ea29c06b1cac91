{{ include "reprise.account" (dict "context" . "component" "agent" "annotations" .Values.agent.accountAnnotations) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: reprise-agent
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes, namespaces], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
---
{{- include "reprise.confinement" (dict "context" . "component" "agent" "groups" (list "") "resources" (list "pods/status")) }}
    - message: Reprise's agent may only report on the labelled pods of its own node.
      expression: >-
        request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([]) ==
          [oldObject.spec.?nodeName.orValue('')] &&
        oldObject.metadata.?labels[?'reprise.dev/enabled'].orValue('') == 'true' &&
        object.metadata.labels == oldObject.metadata.labels
