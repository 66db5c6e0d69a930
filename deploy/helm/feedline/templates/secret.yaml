{{- if not .Values.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "feedline.secret" .) }}
{{- $new := printf "feedline-key-1:%s\n" (randBytes 32 | sha256sum) | b64enc }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "feedline.secret" . }}
  labels:
    {{- include "feedline.labels" . | nindent 4 }}
data:
  key: {{ dig "data" "key" $new $installed }}
{{- end }}
