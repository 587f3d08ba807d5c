-- The shop's tables and sample data. Two first calls may both run this, so each statement can run twice.
BEGIN IMMEDIATE;

CREATE TABLE IF NOT EXISTS customers (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    email TEXT NOT NULL,
    card TEXT NOT NULL
);

CREATE TABLE IF NOT EXISTS products (
    sku TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    description TEXT NOT NULL,
    price_cents INTEGER NOT NULL,
    in_stock INTEGER NOT NULL,
    final_sale INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY,
    customer TEXT NOT NULL REFERENCES customers,
    status TEXT NOT NULL CHECK (status IN ('placed', 'shipped', 'delivered', 'cancelled')),
    address TEXT NOT NULL,
    placed_on TEXT NOT NULL,
    shipped_on TEXT,
    delivered_on TEXT,
    tracking TEXT
);

CREATE TABLE IF NOT EXISTS order_lines (
    order_id INTEGER NOT NULL REFERENCES orders,
    sku TEXT NOT NULL REFERENCES products,
    quantity INTEGER NOT NULL,
    unit_price_cents INTEGER NOT NULL,
    final_sale INTEGER NOT NULL,
    PRIMARY KEY (order_id, sku)
);

CREATE TABLE IF NOT EXISTS refunds (
    id INTEGER PRIMARY KEY,
    idempotency_key TEXT NOT NULL UNIQUE,
    order_id INTEGER NOT NULL,
    sku TEXT NOT NULL,
    amount_cents INTEGER NOT NULL CHECK (amount_cents > 0),
    reason TEXT NOT NULL,
    UNIQUE (order_id, sku),
    FOREIGN KEY (order_id, sku) REFERENCES order_lines
);

CREATE TABLE IF NOT EXISTS tickets (
    id INTEGER PRIMARY KEY,
    idempotency_key TEXT NOT NULL UNIQUE,
    customer TEXT NOT NULL REFERENCES customers,
    summary TEXT NOT NULL
);

INSERT OR IGNORE INTO customers VALUES
    ('ada', 'Ada Okafor', 'ada@example.com', 'Visa ending 4242'),
    ('grace', 'Grace Lindqvist', 'grace@example.com', 'Mastercard ending 4444');

INSERT OR IGNORE INTO products VALUES
    ('TEAPOT', 'Stoneware teapot', '1 litre, with a steel strainer. Dishwasher safe.', 3400, 12, FALSE),
    ('MUG', 'Stoneware mug', '350 ml, for tea or coffee. Dishwasher safe.', 1250, 80, FALSE),
    ('KETTLE', 'Gooseneck kettle', 'Electric, 0.9 litres, for tea and pour-over coffee.', 7900, 5, FALSE),
    ('SKILLET', 'Cast-iron skillet', 'A 26 cm pan for any hob. Wash it by hand.', 4500, 20, FALSE),
    ('KNIFE', 'Chef''s knife', 'A 20 cm blade of carbon steel. Wash it by hand.', 8900, 0, FALSE),
    ('APRON', 'Linen apron', 'One size, in last season''s green.', 1900, 3, TRUE);

-- The dates count back from the first use.
INSERT OR IGNORE INTO orders VALUES
    (1001, 'ada', 'delivered', '12 Alder Street, Portland, OR 97205',
        date('now', '-50 days'), date('now', '-49 days'), date('now', '-45 days'), 'LL48201'),
    (1002, 'ada', 'delivered', '12 Alder Street, Portland, OR 97205',
        date('now', '-9 days'), date('now', '-8 days'), date('now', '-4 days'), 'LL51377'),
    (1003, 'ada', 'shipped', '12 Alder Street, Portland, OR 97205',
        date('now', '-3 days'), date('now', '-2 days'), NULL, 'LL52940'),
    (1004, 'ada', 'placed', '12 Alder Street, Portland, OR 97205', date('now'), NULL, NULL, NULL),
    (2001, 'grace', 'delivered', '7 Harbor Road, Duluth, MN 55802',
        date('now', '-14 days'), date('now', '-13 days'), date('now', '-10 days'), 'LL50512'),
    (2002, 'grace', 'placed', '7 Harbor Road, Duluth, MN 55802', date('now'), NULL, NULL, NULL);

INSERT OR IGNORE INTO order_lines VALUES
    (1001, 'SKILLET', 1, 4500, FALSE),
    (1002, 'TEAPOT', 1, 3400, FALSE),
    (1002, 'MUG', 4, 1250, FALSE),
    (1002, 'APRON', 1, 1900, TRUE),
    (1003, 'KETTLE', 1, 7900, FALSE),
    (1004, 'MUG', 2, 1250, FALSE),
    (2001, 'KNIFE', 1, 8900, FALSE),
    (2002, 'SKILLET', 1, 4500, FALSE);

PRAGMA user_version = 1;
COMMIT;
