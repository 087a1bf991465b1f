scrape_configs:
  - job_name: opserve
    scrape_interval: 15s
    authorization:
      credentials_file: /var/lib/opserve/keys
    static_configs:
      - targets: ["opserve:8000"]
