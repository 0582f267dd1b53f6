#!/bin/sh
# Repeat the thesis's table on our cluster:
#   examples/cluster.sh kitti2015/ kitti_raw/ --slurm partition=gpu time=04:00:00
# It submits and returns. Run it again later to collect the table, beside the published one.
data=$1 raw=$2
shift 2
exec flowsiege reproduce thesis-table-4.1 --data "$data" --train-data "$raw" --download --executor slurm "$@"
