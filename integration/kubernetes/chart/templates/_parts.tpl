{{- define "reprise.image" -}}
{{ required "Set image.repository: build the image from integration/kubernetes/Containerfile." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "reprise.labels" -}}
{app.kubernetes.io/name: reprise, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* Takes a map, and gives lines of TOML. */}}
{{- define "reprise.toml" -}}
{{- range $key, $value := . }}
{{ toJson $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{/* An account and its rights. Takes the context, the component, its rules and its annotations. */}}
{{- define "reprise.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reprise-{{ .component }}
  namespace: {{ .context.Release.Namespace }}
  annotations: {{ toJson (.annotations | default dict) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reprise-{{ .component }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: reprise-{{ .component }}}
subjects:
  - {kind: ServiceAccount, name: reprise-{{ .component }}, namespace: {{ .context.Release.Namespace }}}
{{- end }}

{{/* What the pods of admission and the controller have in common. */}}
{{- define "reprise.servicePod" -}}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux") .Values.placement.nodeSelector) }}
tolerations: {{ toJson .Values.placement.tolerations }}
securityContext:
  runAsUser: 65532
  runAsGroup: 65532
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.placement.spotLabels }}
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions:
            {{- range $key, $value := . }}
            - {key: {{ quote $key }}, operator: NotIn, values: [{{ quote $value }}]}
            {{- end }}
{{- end }}
{{- end }}

{{- define "reprise.serviceContainer" -}}
image: {{ include "reprise.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [/.reprise/bin/python, -u, -m, reprise_cluster]
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Narrows an account's updates more than RBAC can. The caller goes on with the validations. */}}
{{- define "reprise.confinement" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reprise-{{ .component }}
spec:
  policyName: reprise-{{ .component }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: reprise-{{ .component }}
spec:
  matchConstraints:
    resourceRules:
      - operations: [UPDATE]
        apiGroups: {{ toJson .groups }}
        apiVersions: ["*"]
        resources: {{ toJson .resources }}
  matchConditions:
    - name: its-account
      expression: request.userInfo.username == 'system:serviceaccount:{{ .context.Release.Namespace }}:reprise-{{ .component }}'
  validations:
{{- end }}
