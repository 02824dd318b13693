//! What the server tells drivers about itself: Flight SQL's SqlInfo, and its types.
//!
//! JDBC and ODBC cast each value to the width that they expect, so every one is given in that width.

use std::collections::BTreeMap;

use arrow_flight::sql::metadata::{SqlInfoDataBuilder, XdbcTypeInfo, XdbcTypeInfoDataBuilder};
use arrow_flight::sql::{
    self as sql, Nullable, Searchable, SqlInfo, SqlSupportedCaseSensitivity,
    SqlSupportedResultSetConcurrency, SqlSupportedResultSetType, SqlSupportedTransaction,
    SqlTransactionIsolationLevel, XdbcDataType,
};
use datafusion::execution::SessionState;
use flightx_sql::MAX_SQL_BYTES;

/// arrow-flight does not export its enum.
const ANSI92_ENTRY_LEVEL: u8 = 0;
const KEYWORDS: [&str; 10] = [
    "BROADCAST",
    "COPY",
    "EXCHANGE",
    "EXPLAIN",
    "ILIKE",
    "KILL",
    "LIMIT",
    "OFFSET",
    "QUALIFY",
    "SHOW",
];

pub(super) fn of_server(state: &SessionState, is_read_only: bool) -> SqlInfoDataBuilder {
    use SqlInfo::*;
    let mut info = SqlInfoDataBuilder::new();
    add_names(&mut info, state);
    add_abilities(&mut info);
    add_choices(&mut info);
    add_limits(&mut info);
    info.append(FlightSqlServerReadOnly, is_read_only);
    for definition in [SqlDdlCatalog, SqlDdlSchema, SqlDdlTable] {
        info.append(definition, !is_read_only);
    }
    info.append(SqlSupportsConvert, casts());
    info
}

fn add_names(info: &mut SqlInfoDataBuilder, state: &SessionState) {
    use SqlInfo::*;
    let functions = |section: &str| {
        let functions = state.scalar_functions().iter();
        let listed = functions.filter(|(_, f)| {
            f.documentation().is_some_and(|doc| doc.doc_section.label.starts_with(section))
        });
        let mut names: Vec<_> = listed.map(|(name, _)| name.to_uppercase()).collect();
        names.sort();
        names
    };
    info.append(FlightSqlServerName, "flightx");
    info.append(FlightSqlServerVersion, crate::VERSION);
    info.append(FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    info.append(SqlIdentifierQuoteChar, "\"");
    info.append(SqlKeywords, &KEYWORDS[..]);
    info.append(SqlNumericFunctions, functions("Math"));
    info.append(SqlStringFunctions, functions("String"));
    info.append(SqlSystemFunctions, functions("Other"));
    info.append(SqlDatetimeFunctions, functions("Time"));
    info.append(SqlSearchStringEscape, "\\");
    info.append(SqlExtraNameCharacters, "");
    info.append(SqlSchemaTerm, "schema");
    info.append(SqlCatalogTerm, "catalog");
    info.append(SqlProcedureTerm, "procedure");
}

fn add_abilities(info: &mut SqlInfoDataBuilder) {
    use SqlInfo::*;
    let present = [
        FlightSqlServerSql,
        FlightSqlServerCancel,
        FlightSqlServerBulkIngestion,
        SqlAllTablesAreSelectable,
        SqlSupportsColumnAliasing,
        SqlNullPlusNullIsNull,
        SqlSupportsTableCorrelationNames,
        SqlSupportsExpressionsInOrderBy,
        SqlSupportsOrderByUnrelated,
        SqlSupportsLikeEscapeClause,
        SqlSupportsNonNullableColumns,
        SqlCatalogAtStart,
        SqlCorrelatedSubqueriesSupported,
        SqlBatchUpdatesSupported,
    ];
    let absent = [
        FlightSqlServerSubstrait,
        FlightSqlServerIngestTransactionsSupported,
        // It would mean that an alias must differ from its table's name.
        SqlSupportsDifferentTableCorrelationNames,
        SqlSupportsIntegrityEnhancementFacility,
        SqlSelectForUpdateSupported,
        SqlStoredProceduresSupported,
        SqlMaxRowSizeIncludesBlobs,
        SqlTransactionsSupported,
        SqlDataDefinitionCausesTransactionCommit,
        SqlDataDefinitionsInTransactionsIgnored,
        SqlSavepointsSupported,
        SqlNamedParametersSupported,
        SqlLocatorsUpdateCopy,
        SqlStoredFunctionsUsingCallSyntaxSupported,
    ];
    present.into_iter().for_each(|ability| info.append(ability, true));
    absent.into_iter().for_each(|ability| info.append(ability, false));
}

/// One of several values, or a bit for each that holds.
fn add_choices(info: &mut SqlInfoDataBuilder) {
    use SqlInfo::*;
    use sql::SqlOuterJoinsSupportLevel::{SqlFullOuterJoins, SqlLimitedOuterJoins};
    use sql::SqlSupportedGroupBy::{SqlGroupByBeyondSelect, SqlGroupByUnrelated};
    use sql::SqlSupportedSubqueries::*;
    use sql::SqlSupportedUnions::{SqlUnion, SqlUnionAll};
    use sql::SupportedSqlGrammar::{SqlCoreGrammar, SqlMinimumGrammar};
    macro_rules! bits {
        ($($choice:expr),*) => { 0_i32 $(| 1 << $choice as i32)* };
    }
    let any_case = SqlSupportedCaseSensitivity::SqlCaseSensitivityCaseInsensitive as i64;
    let no_transactions = SqlTransactionIsolationLevel::SqlTransactionNone;
    let read_only = SqlSupportedResultSetConcurrency::SqlResultSetConcurrencyReadOnly;
    let forward_only = SqlSupportedResultSetType::SqlResultSetTypeForwardOnly;
    info.append(FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    info.append(SqlIdentifierCase, any_case);
    info.append(SqlQuotedIdentifierCase, any_case);
    info.append(SqlNullOrdering, sql::SqlNullOrdering::SqlNullsSortedHigh as i64);
    info.append(SqlDefaultTransactionIsolation, no_transactions as i64);
    let subqueries = bits!(
        SqlSubqueriesInComparisons,
        SqlSubqueriesInExists,
        SqlSubqueriesInIns,
        SqlSubqueriesInQuantifieds
    );
    for (name, choices) in [
        (SqlSupportedGroupBy, bits!(SqlGroupByUnrelated, SqlGroupByBeyondSelect)),
        (SqlSupportedGrammar, bits!(SqlMinimumGrammar, SqlCoreGrammar)),
        (SqlAnsi92SupportedLevel, bits!(ANSI92_ENTRY_LEVEL)),
        (SqlOuterJoinsSupportLevel, bits!(SqlLimitedOuterJoins, SqlFullOuterJoins)),
        (SqlSchemasSupportedActions, bits!()),
        (SqlCatalogsSupportedActions, bits!()),
        (SqlSupportedPositionedCommands, bits!()),
        (SqlSupportedSubqueries, subqueries),
        (SqlSupportedUnions, bits!(SqlUnion, SqlUnionAll)),
        (SqlSupportedTransactionsIsolationLevels, bits!(no_transactions)),
        (SqlSupportedResultSetTypes, bits!(forward_only)),
        (SqlSupportedConcurrenciesForResultSetUnspecified, bits!()),
        (SqlSupportedConcurrenciesForResultSetForwardOnly, bits!(read_only)),
        (SqlSupportedConcurrenciesForResultSetScrollSensitive, bits!()),
        (SqlSupportedConcurrenciesForResultSetScrollInsensitive, bits!()),
    ] {
        info.append(name, choices);
    }
}

/// 0 means that there is none.
fn add_limits(info: &mut SqlInfoDataBuilder) {
    use SqlInfo::*;
    info.append(SqlMaxStatementLength, MAX_SQL_BYTES as i64);
    info.append(FlightSqlServerStatementTimeout, 0_i32);
    info.append(FlightSqlServerTransactionTimeout, 0_i32);
    let unlimited = [
        SqlMaxBinaryLiteralLength,
        SqlMaxCharLiteralLength,
        SqlMaxColumnNameLength,
        SqlMaxColumnsInGroupBy,
        SqlMaxColumnsInIndex,
        SqlMaxColumnsInOrderBy,
        SqlMaxColumnsInSelect,
        SqlMaxColumnsInTable,
        SqlMaxConnections,
        SqlMaxCursorNameLength,
        SqlMaxIndexLength,
        SqlDbSchemaNameLength,
        SqlMaxProcedureNameLength,
        SqlMaxCatalogNameLength,
        SqlMaxRowSize,
        SqlMaxStatements,
        SqlMaxTableNameLength,
        SqlMaxTablesInSelect,
        SqlMaxUsernameLength,
    ];
    unlimited.into_iter().for_each(|limit| info.append(limit, 0_i64));
}

/// For each type, those that CAST turns it into: text, and the others of its family.
fn casts() -> BTreeMap<i32, Vec<i32>> {
    use sql::SqlSupportsConvert::*;
    let text = [SqlConvertChar, SqlConvertVarchar, SqlConvertLongvarchar];
    let numbers = [
        SqlConvertTinyint,
        SqlConvertSmallint,
        SqlConvertInteger,
        SqlConvertBigint,
        SqlConvertReal,
        SqlConvertFloat,
        SqlConvertDecimal,
        SqlConvertNumeric,
    ];
    let bytes = [SqlConvertBinary, SqlConvertVarbinary, SqlConvertLongvarbinary];
    let dates = [SqlConvertDate, SqlConvertTimestamp];
    let families = [&numbers[..], &bytes, &dates, &[SqlConvertTime], &[SqlConvertBit]];
    let all = families.concat();
    let mut casts = BTreeMap::new();
    for (sources, targets) in families.map(|it| (it, it)).into_iter().chain([(&text[..], &all[..])])
    {
        let targets: Vec<_> = targets.iter().chain(&text).map(|to| *to as i32).collect();
        casts.extend(sources.iter().map(|from| (*from as i32, targets.clone())));
    }
    casts
}

pub(super) fn types() -> XdbcTypeInfoDataBuilder {
    use XdbcDataType::*;
    let mut types = XdbcTypeInfoDataBuilder::new();
    for (name, data_type, digits, prefix) in [
        ("BOOLEAN", XdbcBit, None, None),
        ("TINYINT", XdbcTinyint, Some(3), None),
        ("SMALLINT", XdbcSmallint, Some(5), None),
        ("INTEGER", XdbcInteger, Some(10), None),
        ("BIGINT", XdbcBigint, Some(19), None),
        ("REAL", XdbcReal, Some(7), None),
        ("DOUBLE", XdbcDouble, Some(15), None),
        ("DECIMAL", XdbcDecimal, Some(76), None),
        ("VARCHAR", XdbcVarchar, None, Some("'")),
        ("BYTEA", XdbcVarbinary, None, Some("X'")),
        ("DATE", XdbcDate, None, Some("DATE '")),
        ("TIME", XdbcTime, None, Some("TIME '")),
        ("TIMESTAMP", XdbcTimestamp, None, Some("TIMESTAMP '")),
        ("INTERVAL", XdbcInterval, None, Some("INTERVAL '")),
    ] {
        let is_decimal = data_type == XdbcDecimal;
        let is_text = data_type == XdbcVarchar;
        types.append(XdbcTypeInfo {
            type_name: name.to_owned(),
            data_type,
            sql_data_type: data_type,
            column_size: digits,
            literal_prefix: prefix.map(Into::into),
            literal_suffix: prefix.map(|_| "'".to_owned()),
            create_params: is_decimal.then(|| vec!["precision".to_owned(), "scale".to_owned()]),
            nullable: Nullable::NullabilityNullable,
            case_sensitive: is_text,
            searchable: if is_text { Searchable::Full } else { Searchable::Basic },
            unsigned_attribute: digits.map(|_| false),
            minimum_scale: is_decimal.then_some(0),
            maximum_scale: digits.filter(|_| is_decimal),
            num_prec_radix: digits.map(|_| 10),
            ..XdbcTypeInfo::default()
        });
    }
    types
}
