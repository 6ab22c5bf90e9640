global:
  scrape_interval: 5s

scrape_configs:
  - job_name: pelton
    authorization:
      credentials_file: api_key
    static_configs:
      - targets: [tokenizer:8000]
