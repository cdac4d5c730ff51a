# Criteo's raw layout, as in Kaggle's train.txt and the 1 TB log's day files: tabs and no header.
# Files with a header that names these columns (the BARS copies, Parquet) are read as well.
data:
  format:
    separator: "\t"
    names: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
            C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
            C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
  label: label
  scale: log
  fill: 0
  min_count: 10
  columns:
    I1: {kind: number}
    I2: {kind: number}
    I3: {kind: number}
    I4: {kind: number}
    I5: {kind: number}
    I6: {kind: number}
    I7: {kind: number}
    I8: {kind: number}
    I9: {kind: number}
    I10: {kind: number}
    I11: {kind: number}
    I12: {kind: number}
    I13: {kind: number}
    C1: {kind: category}
    C2: {kind: category}
    C3: {kind: category}
    C4: {kind: category}
    C5: {kind: category}
    C6: {kind: category}
    C7: {kind: category}
    C8: {kind: category}
    C9: {kind: category}
    C10: {kind: category}
    C11: {kind: category}
    C12: {kind: category}
    C13: {kind: category}
    C14: {kind: category}
    C15: {kind: category}
    C16: {kind: category}
    C17: {kind: category}
    C18: {kind: category}
    C19: {kind: category}
    C20: {kind: category}
    C21: {kind: category}
    C22: {kind: category}
    C23: {kind: category}
    C24: {kind: category}
    C25: {kind: category}
    C26: {kind: category}
