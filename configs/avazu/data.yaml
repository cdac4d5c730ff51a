# Avazu's raw layout, which both protocols extend.
data:
  label: click
  missing_is_oov: true
  columns:
    hour: {kind: timestamp, format: "%y%m%d%H", parts: [hour, weekday, weekend]}
    C1: category
    banner_pos: category
    site_id: category
    site_domain: category
    site_category: category
    app_id: category
    app_domain: category
    app_category: category
    device_id: category
    device_ip: category
    device_model: category
    device_type: category
    device_conn_type: category
    C14: category
    C15: category
    C16: category
    C17: category
    C18: category
    C19: category
    C20: category
    C21: category
