mkdir results
PATH=$TESTBED_TOOLS/apptainer/bin:$PATH apptainer --quiet exec --nv --pwd /results \
    --bind "results:/results,$PWD:/code:ro,$TESTBED_WORKLOADS" "$TESTBED_IMAGES/image.sif" \
    "$TESTBED_WORKLOADS/bin/python" /code/train.py "$1" fork
