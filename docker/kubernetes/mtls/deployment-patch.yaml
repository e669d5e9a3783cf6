- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --tls_cert=/etc/shardplan/tls/tls.crt
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --tls_key=/etc/shardplan/tls/tls.key
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --tls_client_ca=/etc/shardplan/tls/ca.crt
- op: add
  path: /spec/template/spec/containers/0/volumeMounts
  value:
    - {name: tls, mountPath: /etc/shardplan/tls, readOnly: true}
- op: add
  path: /spec/template/spec/volumes
  value:
    - name: tls
      secret:
        secretName: shardplan-tls
        defaultMode: 0440 # The server reads it through the pod's fsGroup.
