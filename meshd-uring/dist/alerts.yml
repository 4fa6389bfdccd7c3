# Example rules for Prometheus, which scrapes each daemon's --metrics address.
groups:
  - name: mesh
    rules:
      - alert: MeshMemberLost
        # By a member that has a quorum: one without sees everybody as lost.
        expr: max by (job, member, address) (mesh_member_up and on (job, instance) mesh_quorum == 1) == 0
        for: 1m
        annotations:
          summary: "Member {{ $labels.member }} ({{ $labels.address }}) is out of the view. See mesh events."
      - alert: MeshQuorumLost
        # Dead daemons report nothing, so those that reported within a day count as 0.
        expr: max by (job) (mesh_quorum or 0 * last_over_time(mesh_quorum[1d])) == 0
        for: 30s
        annotations:
          summary: "No member has a quorum, so all rounds wait. See mesh doctor."
      - alert: MeshGroupStalled
        expr: max by (job, group) (mesh_group_waiting_seconds) > 60
        annotations:
          summary: "Group {{ $labels.group }} has waited over a minute. mesh status names the member."
