//! Names in any letter case.

use super::*;

fn lake() -> Folder {
    let lake = Folder::new();
    let trips = r#"SELECT * FROM (VALUES (1, 10, {'City': 'Oslo', 'Geo': {'Lat': 59}}),
        (2, 20, {'City': 'Rome', 'Geo': {'Lat': 41}}), (2, 30, {'City': 'Rome', 'Geo': {'Lat': 41}}))
        t("VendorID", "Fare", "Place")"#;
    lake.put("Trips.parquet", trips);
    let vendors = r#"SELECT * FROM (VALUES (1, 'Ann'), (3, 'Cy')) t(vendorid, "Name")"#;
    lake.put("vendors.parquet", vendors);
    let odd = r#"SELECT 1 AS "id", 2 AS "ID", 3 AS "Größe", [{'Price': 4}] AS "Items", 5 AS "a.B""#;
    lake.put("odd.parquet", odd);
    lake.serve(Server::builder().owner_rights(true).data(lake.location("")));
    lake
}

#[test]
fn results_keep_the_spelling_of_the_file_or_the_alias() {
    lake().check(&[
        ("SELECT vendorid, \"FARE\" FROM trips WHERE fare = 10", "VendorID,Fare|1,10"),
        ("SELECT T.fare FROM \"TRIPS\" t WHERE t.VENDORID = 1", "Fare|10"),
        ("SELECT PUBLIC.trips.fare FROM DataFusion.Public.trips WHERE fare = 10", "Fare|10"),
        ("SELECT vendorid AS V, SUM(fare) AS Total FROM trips GROUP BY v HAVING total > 10 ORDER BY TOTAL", "V,Total|2,50"),
        ("SELECT \"SUM\"(fare) AS FARE FROM trips GROUP BY vendorid ORDER BY fare DESC", "FARE|50|10"),
        ("SELECT -fare AS FARE FROM trips ORDER BY Fare", "FARE|-30|-20|-10"),
        ("SELECT sum(fare) AS FARE FROM trips GROUP BY vendorid HAVING sum(FARE) > 10", "FARE|50"),
        ("SELECT sum(fare) AS Fare FROM trips GROUP BY vendorid HAVING sum(fare) > 10 ORDER BY sum(fare)", "Fare|50"),
        ("SELECT fare + 1 AS Fare FROM trips t ORDER BY t.fare LIMIT 1", "fare|11"),
        ("SELECT fare / 100 AS Fare, count(*) AS n FROM trips GROUP BY fare / 100", "Fare,n|0,3"),
        ("SELECT vendorid AS VENDORID FROM trips GROUP BY ROLLUP (VendorId) ORDER BY vendorid", "VENDORID|1|2|NULL"),
        ("SELECT * EXCLUDE (place) REPLACE (fare + 1 AS FARE) FROM trips WHERE fare = 10", "VendorID,Fare|1,11"),
        ("SELECT V.* FROM vendors v WHERE name = 'Cy'", "vendorid,Name|3,Cy"),
        ("SELECT rank() OVER w AS R FROM trips WINDOW \"W\" AS (ORDER BY fare) QUALIFY r = 2", "R|2"),
        ("SELECT DISTINCT ON (vendorid) fare FROM trips ORDER BY VENDORID, FARE", "Fare|10|20"),
        ("SELECT GRÖSSE, \"A.b\" FROM odd", "Größe,a.B|3,5"),
        ("SELECT VALUE FROM RANGE(1)", "value|0"),
        ("SELECT x FROM (VALUES (1)) T(X)", "X|1"),
        ("SELECT * FROM trips |> WHERE fare = 10 |> SELECT FARE AS F |> SELECT f", "F|10"),
    ]);
}

#[test]
fn the_innermost_scope_decides() {
    lake().check(&[
        // Were the outer, exact spelling to win, the condition would hold for every row.
        ("SELECT fare FROM trips WHERE VendorID IN (SELECT VendorID FROM vendors)", "Fare|10"),
        ("SELECT name FROM vendors V WHERE EXISTS (SELECT 1 FROM trips WHERE vendorid = v.VENDORID)", "Name|Ann"),
        ("SELECT total FROM (SELECT max(fare) AS Total FROM trips) AS S WHERE s.TOTAL > 0", "Total|30"),
        ("WITH Big AS (SELECT * FROM trips WHERE fare > 20) SELECT BIG.fare FROM big", "Fare|30"),
        ("WITH TRIPS(N) AS (SELECT 7) SELECT n FROM Trips", "N|7"),
        ("WITH RECURSIVE R(N) AS (SELECT 1 UNION ALL SELECT r.n + 1 FROM r WHERE n < 2) SELECT n FROM r", "N|1|2"),
        ("SELECT fare FROM trips UNION SELECT VENDORID FROM vendors ORDER BY FARE LIMIT 1", "Fare|1"),
        ("SELECT l.x FROM vendors v, LATERAL (SELECT fare AS X FROM trips t WHERE t.vendorid = V.vendorid) L", "X|10"),
    ]);
}

#[test]
fn joins_match_columns_that_are_spelled_differently() {
    lake().check(&[
        ("SELECT VENDORID, fare, name FROM trips JOIN vendors USING (vendorid)", "VendorID,Fare,Name|1,10,Ann"),
        ("SELECT * EXCLUDE (place) FROM trips NATURAL JOIN vendors", "VendorID,Fare,Name|1,10,Ann"),
        ("SELECT t.vendorid, v.VendorID FROM trips t FULL JOIN vendors v USING (VENDORID) WHERE name = 'Cy'", "VendorID,vendorid|NULL,3"),
        ("SELECT vendorid FROM trips FULL JOIN vendors USING (vendorid) WHERE fare = 10", "VendorID|1"),
        ("SELECT count(*) AS n FROM vendors a JOIN trips b USING (vendorid) JOIN trips c USING (vendorid)", "n|1"),
        ("SELECT v.name, count(*) AS n FROM trips LEFT JOIN vendors v USING (vendorid) GROUP BY v.name, v.vendorid ORDER BY n", "Name,n|Ann,1|NULL,2"),
        ("SELECT VENDORID FROM vendors LEFT ANTI JOIN trips ON vendors.vendorid = trips.vendorid", "vendorid|3"),
        ("SELECT vendorid FROM trips UNION BY NAME SELECT vendorid FROM vendors ORDER BY VENDORID", "VendorID|1|2|3"),
    ]);
}

#[test]
fn struct_fields_match_too() {
    lake().check(&[
        (
            "SELECT place.city AS c, T.PLACE.geo.LAT AS l FROM trips t WHERE fare = 10",
            "c,l|Oslo,59",
        ),
        ("SELECT place['CITY'] AS c FROM trips WHERE fare = 10", "c|Oslo"),
        ("SELECT O.items[1].price AS p FROM odd o", "p|4"),
        ("SELECT i.PRICE AS p FROM (SELECT unnest(items) AS I FROM odd)", "p|4"),
        ("SELECT map {'a': 1, 'A': 2}['A'] AS v", "v|2"),
        (
            "SELECT place.citty FROM trips",
            "!field 'citty' not found. Did you mean 'City'? at Line: 1, Column: 14",
        ),
    ]);
}

#[test]
fn mistakes_get_a_suggestion_and_a_position() {
    lake().check(&[
        ("SELECT id, \"ID\" FROM odd", "id,ID|1,2"),
        (
            "SELECT Id FROM odd",
            "!'Id' is ambiguous: it matches both 'id' and 'ID' at Line: 1, Column: 8",
        ),
        ("SELECT fare FROM trips a, trips b", "!ambiguous... at Line: 1, Column: 8"),
        (
            "SELECT 1,\n Faer FROM trips",
            "!column 'Faer' not found. Did you mean 'Fare'? at Line: 2, Column: 2",
        ),
        ("SELECT 1 FROM trips WHERE zzz > 1", "!column 'zzz' not found at Line: 1, Column: 27"),
        ("SELECT x.fare FROM trips t", "!column 'x.fare' not found. Did you mean 't.Fare'?"),
        (
            "SELECT * FROM trip",
            "!table 'trip' not found. Did you mean 'Trips'? at Line: 1, Column: 15",
        ),
        ("SELECT * FROM publik.trips", "!schema 'publik' not found. Did you mean 'public'?"),
        ("DROP TABLE vendor", "!Did you mean 'vendors'?"),
    ]);
}

#[test]
fn statements_find_their_tables() {
    let lake = lake();
    lake.check(&[
        ("CREATE VIEW Cheap(Price) AS SELECT fare FROM trips WHERE fare = 10", ""),
        ("SELECT price FROM CHEAP", "Price|10"),
        ("CREATE VIEW cheap AS SELECT 1", "!already exists"),
        ("SELECT TABLE_NAME FROM Information_Schema.TABLES WHERE table_type = 'VIEW' AND table_schema = 'public'", "table_name|Cheap"),
        ("DROP VIEW cHeAp", ""),
        ("SELECT * FROM Cheap", "!not found"),
        ("CREATE TABLE Notes (Id INT, Body TEXT, PRIMARY KEY (ID))", ""),
        ("INSERT INTO notes (BODY, id) VALUES ('x', 1)", "count|1"),
        ("UPDATE NOTES SET body = 'y' WHERE ID = 1", "count|1"),
        ("SELECT body FROM notes", "Body|y"),
        ("DELETE FROM notes WHERE id = 1", "count|1"),
        ("INSERT INTO vendors SELECT * FROM vendors", "!COPY"),
    ]);
    for sql in ["DESCRIBE TRIPS", "SHOW COLUMNS FROM trips", "DESCRIBE '$/Trips.parquet'"] {
        assert!(lake.run(sql).unwrap().contains("VendorID"), "{sql}");
    }
    assert!(lake.run("SHOW TABLES").unwrap().contains("Trips"));
}

#[test]
fn a_long_chain_of_ors_is_planned() {
    let terms: Vec<_> = (11..10_010).map(|n| format!("FARE = {n}")).collect();
    let sql = format!("SELECT DISTINCT vendorid FROM trips WHERE {}", terms.join(" OR "));
    assert_eq!(lake().run(&sql).unwrap(), "VendorID|2");
}
