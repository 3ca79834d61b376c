---
Tenants: {"a: b": {match: ["2001:db8::/32", 10.0.0.1], ports: 80-90, quota_anchor: 2026-01-31, timezone: +02:00}, null: ~}
