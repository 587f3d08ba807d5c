#!/bin/sh
# Creates or upgrades Temporal's two databases. It runs at every start.
set -eu

prepare() {
    sql="temporal-sql-tool --plugin postgres12 --ep postgres --user temporal --db $1"
    update="$sql update-schema -d /etc/temporal/schema/postgresql/v12/$2/versioned"
    # `setup-schema` sets the version back to 0.0, so it runs only where an update finds no schema.
    $update || { $sql create; $sql setup-schema -v 0.0; $update; }
}

prepare temporal temporal
prepare temporal_visibility visibility
