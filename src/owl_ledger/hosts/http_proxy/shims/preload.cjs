// Send Node clients that ignore proxy variables through `owl run`. This runs in the program's own Node, 14 or later.
"use strict";

function installPatches(proxy) {
  const fs = require("fs");
  const http = require("http");
  const https = require("https");
  const net = require("net");
  const tls = require("tls");
  const authorization = `Basic ${Buffer.from(`${proxy.username}:${proxy.password}`).toString("base64")}`;

  function openTunnel(host, port, callback) {
    const target = net.isIPv6(host) ? `[${host}]:${port}` : `${host}:${port}`;
    const socket = net.connect({ host: proxy.hostname, port: proxy.port, noDelay: true });
    let response = "";
    const fail = (error) => {
      socket.destroy();
      callback(error);
    };
    const failWith = (reason) =>
      fail(Object.assign(new Error(`owl run could not connect to ${target}: ${reason}`), { code: "ECONNREFUSED" }));
    const onEnd = () => failWith("the proxy closed the connection");
    const onData = (chunk) => {
      response += chunk.toString("latin1");
      if (!response.includes("\r\n\r\n")) return;
      socket.off("data", onData).off("end", onEnd).off("error", fail);
      if (/^HTTP\/1\.\d 200/.test(response)) callback(null, socket);
      else failWith(response.split("\r\n")[0]);
    };
    socket.on("data", onData).on("end", onEnd).on("error", fail);
    socket.write(`CONNECT ${target} HTTP/1.1\r\nProxy-Authorization: ${authorization}\r\n\r\n`);
  }

  // An explicit `ca` replaces the default roots, and with them the run's CA.
  const createSecureContext = tls.createSecureContext;
  tls.createSecureContext = function (options) {
    const caPath = process.env.OWL_RUN_CA;
    if (!options || !options.ca || options.requestCert || !fs.existsSync(caPath)) return createSecureContext(options);
    return createSecureContext({ ...options, ca: [].concat(options.ca, fs.readFileSync(caPath)) });
  };

  for (const { Agent } of [http, https]) {
    const createConnection = Agent.prototype.createConnection;
    Agent.prototype.createConnection = function (options, callback) {
      const host = options.host || "localhost";
      const isProxied = (this.options && this.options.proxyEnv) || `${host}:${options.port}` === proxy.host;
      if (isProxied || options.socketPath || options.socket || typeof callback !== "function") {
        return createConnection.apply(this, arguments);
      }
      openTunnel(host, options.port, (error, socket) => {
        if (error) callback(error);
        else callback(null, Agent === https.Agent ? createConnection.call(this, { ...options, socket }) : socket);
      });
      return undefined;
    };
  }

  // Before NODE_USE_ENV_PROXY existed, fetch had no proxy support. Its dispatcher accepts a custom connector.
  if (typeof fetch === "function" && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
    const dispatcherKey = Symbol.for("undici.globalDispatcher.1");
    void Response; // Loads undici, which creates the default dispatcher.
    const connect = ({ hostname, port, protocol }, callback) => {
      const isSecure = protocol === "https:";
      const host = hostname.replace(/^\[|\]$/g, "");
      openTunnel(host, port || (isSecure ? 443 : 80), (error, socket) => {
        if (error || !isSecure) return callback(error, socket);
        const secure = tls.connect({ socket, host, servername: net.isIP(host) ? undefined : host });
        return secure.once("error", callback).once("secureConnect", () => callback(null, secure.off("error", callback)));
      });
    };
    globalThis[dispatcherKey] = new globalThis[dispatcherKey].constructor({ connect });
  }
}

if (process.env.OWL_RUN_PROXY) installPatches(new URL(process.env.OWL_RUN_PROXY));
