global:
  scrape_interval: 5s

scrape_configs:
  - job_name: pelton
    static_configs:
      - targets: [tokenizer:9000]
