{{- define "feedline.name" -}}
{{- $name := ternary .Release.Name (printf "%s-feedline" .Release.Name) (contains "feedline" .Release.Name) -}}
{{- /* A pool's name goes after it, within 63 characters. */ -}}
{{- if gt (len $name) 41 }}{{ printf "%s-%s" (trunc 32 $name) (sha256sum $name | trunc 8) }}{{ else }}{{ $name }}{{ end -}}
{{- end }}

{{- define "feedline.secret" -}}
{{ .Values.existingSecret | default (include "feedline.name" .) }}
{{- end }}

{{- define "feedline.selector" -}}
app.kubernetes.io/name: feedline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "feedline.labels" -}}
{{ include "feedline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "feedline.podAnnotations" -}}
{{ merge (deepCopy .Values.podAnnotations) (dict "prometheus.io/scrape" "true" "prometheus.io/port" "7412") | toYaml }}
{{- end }}

{{- /* These two take `root`, and as `own` the values of the dispatcher or of a pool. */}}
{{- define "feedline.pod" -}}
automountServiceAccountToken: false
# A Service called feedline-pool would otherwise set FEEDLINE_POOL_PORT, which is a flag's variable.
enableServiceLinks: false
securityContext: {{ toJson .root.Values.podSecurityContext }}
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
nodeSelector: {{ toJson .own.nodeSelector }}
tolerations: {{ toJson .own.tolerations }}
affinity: {{ toJson .own.affinity }}
volumes:
  - name: key
    secret:
      secretName: {{ include "feedline.secret" .root | quote }}
      items: [{key: key, path: key}]
  - name: tmp
    emptyDir: {}
  {{- range .own.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "feedline.container" -}}
imagePullPolicy: {{ .root.Values.imagePullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  - {name: FEEDLINE_KEY_FILE, value: /etc/feedline/key}
  - {name: FEEDLINE_METRICS, value: "0.0.0.0:7412"}
  - {name: FEEDLINE_LOG_FORMAT, value: {{ .root.Values.logFormat }}}
  {{- range .own.env }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  - {name: key, mountPath: /etc/feedline, readOnly: true}
  - {name: tmp, mountPath: /tmp}
  {{- range .own.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
# A GPU pool compiles its kernels and checks them before it answers.
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}
