{{- if not .Values.keys.existingSecret }}
{{- $kept := dig "data" "site.key" "" (lookup "v1" "Secret" .Release.Namespace "reprise-keys") }}
apiVersion: v1
kind: Secret
metadata:
  name: reprise-keys
  namespace: {{ .Release.Namespace }}
  annotations:
    # No checkpoint can be restored without the key, so it outlives `helm uninstall`.
    helm.sh/resource-policy: keep
data:
  site.key: {{ $kept | default (randBytes 32 | sha256sum | b64enc) }}
  {{- with .Values.store.url }}
  {{- $options := required "Set store.options to the bucket's credentials, or to {ambient_credentials: true}." ($.Values.store.options | default nil) }}
  buckets.toml: {{ printf "[%s]%s\n" (toJson .) (include "reprise.toml" $options) | b64enc }}
  {{- end }}
{{- end }}
