<!-- For users.d. Every user who has no other profile gets these settings. -->
<clickhouse>
    <profiles>
        <default>
            <!-- The caps on one query that the embedded endpoint has. -->
            <max_execution_time>100</max_execution_time>
            <max_memory_usage>4000000000</max_memory_usage>
            <max_result_bytes>500000000</max_result_bytes>

            <!-- A query is logged with its parameters, such as questions and the keys and words of
                 memory. A log would keep those after their tenant has been erased. -->
            <log_queries>0</log_queries>
            <!-- A query that fails is written to the server's log files all the same. -->
            <log_queries_cut_to_length>32</log_queries_cut_to_length>
        </default>
    </profiles>
</clickhouse>
