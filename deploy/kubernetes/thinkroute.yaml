# Set the image, the model and the upstreams' addresses, then:
#   kubectl create secret generic thinkroute --from-literal=api-key="$(openssl rand -hex 24)"
#   kubectl apply -f deploy/kubernetes/
# An admin-key in that Secret opens /v1/events and /v1/streams, which show everyone's output.
# No Secret is kept here, because an example key would end up guarding a real server.
apiVersion: v1
kind: ConfigMap
metadata:
  name: thinkroute
data:
  THINKROUTE_MODEL: HuggingFaceTB/SmolLM3-3B
  # List each engine, with spaces between them, or one balancer. A Service in front of several would
  # scatter a conversation over their caches. Name no Service "vllm": that sets VLLM_PORT in vLLM's
  # pod to a URL, and vLLM refuses to start.
  THINKROUTE_UPSTREAM: http://engine-0.engine:8000/v1 http://engine-1.engine:8000/v1
  THINKROUTE_REDIS: redis://thinkroute-redis:6379/0
  THINKROUTE_GRACE: "30"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thinkroute
spec:
  replicas: 2
  selector:
    matchLabels: {app: thinkroute}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: thinkroute}
    spec:
      # preStop's 5 s, THINKROUTE_GRACE, and time for the last frames and the last writes to Redis.
      terminationGracePeriodSeconds: 50
      # The Service below would otherwise set THINKROUTE_PORT to tcp://<its address>.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: thinkroute
          image: thinkroute:0.2.0
          envFrom:
            - configMapRef: {name: thinkroute}
          env:
            - name: THINKROUTE_API_KEY
              valueFrom:
                secretKeyRef: {name: thinkroute, key: api-key}
            - name: THINKROUTE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: thinkroute, key: admin-key, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # One event loop does the work, so add replicas rather than cores. There is
          # no CPU limit, because throttling would pause every stream at once.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests keep coming until every node has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: thinkroute
spec:
  selector: {app: thinkroute}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: thinkroute
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: thinkroute}
