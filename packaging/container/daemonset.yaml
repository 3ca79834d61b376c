# One agent on each node that is labelled tollgate=on. Set the image, the interface and the port.
#
# This file has not been applied to a cluster. tests/install/run starts the image's entrypoint with these arguments,
# capabilities and directories in a debootstrap root.
#
# Deleting a pod leaves the kernel enforcing, which is what an update needs. Before deleting the DaemonSet, run
# `tollctl detach` in each of its pods.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tollgate
spec:
  selector:
    matchLabels: {app: tollgate}
  updateStrategy:
    # The old agent must have stopped before the new one can open the ledger.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app: tollgate}
    spec:
      nodeSelector: {tollgate: "on"}
      automountServiceAccountToken: false
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # With SYS_ADMIN, SYS_PTRACE and the AppArmor profile below, this lets tollgate-scout list the sockets of other pods.
      hostPID: true
      containers:
        - name: tollgated
          image: tollgate
          imagePullPolicy: IfNotPresent
          args: [--interface, eth0, --port, "8000"]
          env:
            - name: TOLLGATE_HOST_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext:
            readOnlyRootFilesystem: true
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              # The last four are for the entrypoint, and are gone when the agent starts.
              add: [NET_ADMIN, BPF, PERFMON, SYS_ADMIN, SYS_PTRACE, CHOWN, DAC_OVERRIDE, SETUID, SETGID]
          readinessProbe:
            exec: {command: [tollctl, status]}
          volumeMounts:
            - {name: run, mountPath: /run/tollgate}
            - {name: state, mountPath: /var/lib/tollgate}
            - {name: pins, mountPath: /pins}
      volumes:
        - {name: run, hostPath: {path: /run/tollgate, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/tollgate, type: DirectoryOrCreate}}
        - {name: pins, hostPath: {path: /sys/fs/bpf/tollgate, type: DirectoryOrCreate}}
