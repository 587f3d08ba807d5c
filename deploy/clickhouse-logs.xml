<!-- For config.d. By default the server writes each query to its log file and to these tables,
     which would keep a tenant's words after the tenant has been erased. -->
<clickhouse>
    <logger>
        <level>warning</level>
    </logger>
    <query_log remove="remove"/>
    <text_log remove="remove"/>
</clickhouse>
