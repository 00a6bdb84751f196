# A launcher without devices, and two agents. Scaling the agents scales the cluster. Every pod serves clients, and the
# agents keep their workers while the launcher's pod is replaced, so their requests only pause.
# First build the Dockerfile's image. Load it onto the nodes, or push it to a registry and name that in both `image`s.
# Then make the secrets:
#   kubectl create secret generic paddock --from-literal=PADDOCK_CLUSTER_TOKEN=$(openssl rand -hex 32) \
#     --from-literal=PADDOCK_API_KEY=$(openssl rand -hex 32) --from-literal=PADDOCK_ADMIN_KEY=$(openssl rand -hex 32)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paddock-launcher
spec:
  replicas: 1
  strategy: {type: Recreate}  # An agent joins one launcher.
  selector:
    matchLabels: {app: paddock, part: launcher}
  template:
    metadata:
      labels: {app: paddock, part: launcher}
    spec:
      terminationGracePeriodSeconds: 55  # preStop, --drain-timeout, and the time to end its processes
      containers:
        - name: launcher
          image: paddock:local
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --revision=main  # Name a commit, or a new pod may fetch other weights, and then the agents start anew.
            - --host=0.0.0.0
            - --device=cpu
            - --device-ids=none
            - --listen=0.0.0.0:7000
            - --cache-transfer-port=7001
            - --metrics-port=9000
          envFrom:
            - secretRef: {name: paddock}
          ports:
            - {name: http, containerPort: 8000}
            - {name: join, containerPort: 7000}
            - {name: metrics, containerPort: 9000}
          startupProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /ping, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          lifecycle:
            preStop:  # The Service must stop sending requests before the pod begins to refuse them.
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: paddock
spec:
  selector: {app: paddock}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: paddock-join
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # The launcher is not ready until an agent has joined.
  selector: {app: paddock, part: launcher}
  ports:
    - {name: join, port: 7000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paddock-agent
spec:
  replicas: 2
  selector:
    matchLabels: {app: paddock, part: agent}
  template:
    metadata:
      labels: {app: paddock, part: agent}
    spec:
      terminationGracePeriodSeconds: 55  # SIGTERM moves the requests away, within --drain-timeout.
      containers:
        - name: agent  # It needs no liveness probe: the launcher watches it, and it restarts its own workers.
          image: paddock:local
          imagePullPolicy: IfNotPresent
          args: [join, "paddock-join:7000", --host=0.0.0.0, --port=8000]
          env:
            - name: PADDOCK_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: paddock, key: PADDOCK_CLUSTER_TOKEN}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:  # It stays ready while the launcher is away, and new requests then wait.
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          lifecycle:
            preStop:  # The Service must stop sending requests before the pod begins to refuse them.
              exec: {command: [sleep, "5"]}
          resources:
            limits: {cpu: "4", memory: 8Gi}
