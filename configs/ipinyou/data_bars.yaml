# The BARS copy iPinYou_x1, whose fields are derived already. It has no validation file:
#   data.train=DIR/train.csv data.test=DIR/test.csv
# This is FCN's protocol. For the XCrossNet paper's, add data.min_count=1.
extends: data_fcn.yaml
data:
  adapter: null
  format: {separator: ",", names: [], quoted: true, encoding: utf-8}
  label: click
  columns:
    timestamp: null
    weekday: category
    hour: category
    system_browser: {kind: category, source: useragent}
    price_band: {kind: category, source: slotprice}
