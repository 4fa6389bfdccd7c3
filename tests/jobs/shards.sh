# Writes a sharded checkpoint every $2 seconds, and removes the one before the last. Rank 0 writes
# `done` once all shards are there. $1 is a directory that all ranks share, and that keeps its power.
set -e
shared=$1 attempt=$MESH_RESTART
shard() { yes "$1 $2" | head -c 1000000; }
await() { until [ -e "$shared/$attempt.$1" ]; do sleep 0.02; done; }

step=$(ls out/*/done 2>/dev/null | cut -d/ -f2 | sort -n | tail -1)
verdict=whole
if [ -n "$step" ]; then
    [ -s "out/$step/done" ] || verdict=torn
    for rank in $(cat "out/$step/done"); do
        shard "$step" "$rank" | cmp -s - "out/$step/$rank" || verdict=torn
    done
fi
echo "$attempt $verdict ${step:=0} $(tail -1 "$shared/newest")" >> "$shared/found"
touch "$shared/$attempt.looked.$MESH_RANK"
for rank in $(seq 0 $((MESH_SIZE - 1))); do await "looked.$rank"; done
[ "$MESH_RANK" != 0 ] || echo "$step" >> "$shared/newest"

mkdir -p out
exec 3> "out/log$MESH_RANK"
while step=$((step + 1)); do
    echo "$step" >&3
    mkdir -p "out/$step"
    shard "$step" "$MESH_RANK" > "out/$step/$MESH_RANK"
    touch "$shared/$attempt.$step.$MESH_RANK"
    if [ "$MESH_RANK" = 0 ]; then
        for rank in $(seq 0 $((MESH_SIZE - 1))); do await "$step.$rank"; done
        seq 0 $((MESH_SIZE - 1)) > "out/$step/done"
        echo "$step" >> "$shared/newest"
        rm -rf "out/$((step - 2))"
        touch "$shared/$attempt.saved" "$shared/$attempt.$step.done"
    fi
    await "$step.done"
    sleep "$2"
done
