# An example: see docs/deployment.md. It is checked against Kubernetes' schemas, but has not run on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ait-diffusion
spec:
  replicas: 1
  selector:
    matchLabels: {app: ait-diffusion}
  template:
    metadata:
      labels: {app: ait-diffusion}
    spec:
      # More than preStop and --drain-seconds together.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would set variables that start with AIT_DIFFUSION_.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # A bundle runs only on the GPU architecture that it was built for. In a mixed cluster, add a nodeSelector.
      containers:
        - name: server
          image: registry.example.com/ait-diffusion:1
          args: [--bundle, /models/sd, --drain-seconds, "25"]
          env:
            - name: AIT_DIFFUSION_API_KEY
              valueFrom:
                secretKeyRef: {name: ait-diffusion, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          # Up to 15 minutes to load the bundle and warm up.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /health: the server replaces a dead worker itself, and is unready meanwhile.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Requests keep arriving until the Service has dropped this pod.
            preStop:
              exec: {command: [sleep, "5"]}
          # Starting points, not measurements.
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: ait-diffusion-models, readOnly: true}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: ait-diffusion
spec:
  selector: {app: ait-diffusion}
  ports:
    - {name: http, port: 80, targetPort: http}
