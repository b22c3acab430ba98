export { Ledger, PaymentBlocked } from "./ledger.js";
