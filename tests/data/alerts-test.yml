# For `promtool test rules`. Member 2 goes after 2 minutes, member 1 after 6, and a group stalls after 8.
rule_files: [../../meshd-uring/dist/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'mesh_quorum{job="mesh",instance="a"}', values: "1x5 0x5"}
      - {series: 'mesh_member_up{job="mesh",instance="a",member="1",address="b:7701"}', values: "1x5 0x5"}
      - {series: 'mesh_member_up{job="mesh",instance="a",member="2",address="c:7701"}', values: "1x1 0x9"}
      - {series: 'mesh_group_waiting_seconds{job="mesh",instance="a",group="g"}', values: "0x7 90x3"}
    alert_rule_test:
      - {eval_time: 1m, alertname: MeshMemberLost, exp_alerts: []}
      - eval_time: 4m
        alertname: MeshMemberLost
        exp_alerts:
          - exp_labels: {job: mesh, member: "2", address: "c:7701"}
            exp_annotations: {summary: "Member 2 (c:7701) is out of the view. See mesh events."}
      - {eval_time: 4m, alertname: MeshQuorumLost, exp_alerts: []}
      - {eval_time: 4m, alertname: MeshGroupStalled, exp_alerts: []}
      - eval_time: 9m
        alertname: MeshQuorumLost
        exp_alerts:
          - exp_labels: {job: mesh}
            exp_annotations: {summary: "No member has a quorum, so all rounds wait. See mesh doctor."}
      - eval_time: 9m
        alertname: MeshGroupStalled
        exp_alerts:
          - exp_labels: {job: mesh, group: g}
            exp_annotations: {summary: "Group g has waited over a minute. mesh status names the member."}
  # Every daemon is dead after 2 minutes.
  - interval: 1m
    input_series:
      - {series: 'mesh_quorum{job="mesh",instance="a"}', values: "1x2 stale"}
    alert_rule_test:
      - {eval_time: 2m, alertname: MeshQuorumLost, exp_alerts: []}
      - eval_time: 20m
        alertname: MeshQuorumLost
        exp_alerts:
          - exp_labels: {job: mesh}
            exp_annotations: {summary: "No member has a quorum, so all rounds wait. See mesh doctor."}
