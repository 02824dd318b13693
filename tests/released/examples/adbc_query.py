# Pins examples/adbc_query.py as release 0.1.0 had it. This copy is never edited.
"""Flight SQL through ADBC, with parameters and metadata: python examples/adbc_query.py [URL]"""

import sys

from adbc_driver_flightsql import dbapi

URL = sys.argv[1] if len(sys.argv) > 1 else "grpc://127.0.0.1:50051"


def main() -> None:
    with dbapi.connect(URL, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.execute("""CREATE OR REPLACE VIEW squares
                          AS SELECT value AS n, value * value AS square FROM range(1000)""")
        print("columns:", connection.adbc_get_table_schema("squares").names)

        cursor.execute("SELECT n, square FROM squares WHERE n BETWEEN ? AND ? ORDER BY n", (3, 5))
        print("rows:", cursor.fetchall())

        cursor.execute("DROP VIEW squares")


if __name__ == "__main__":
    main()
