// Swagger UI. The OpenAPI file's examples name modules only to a caller with the key, so Authorize loads it again.

function show(authorization) {
  const headers = authorization ? { Authorization: `Bearer ${Object.values(authorization)[0].value}` } : {};
  const domNode = document.createElement("div");
  document.body.replaceChildren(domNode);
  const ui = SwaggerUIBundle({
    domNode,
    url: "openapi.json",
    validatorUrl: null,
    deepLinking: true,
    tryItOutEnabled: true,
    requestInterceptor: (request) => (request.loadSpec ? { ...request, headers } : request),
    onComplete: () => authorization && ui.authActions.authorize(authorization),
    plugins: [{ statePlugins: { auth: { wrapActions: { authorizeWithPersistOption: () => show } } } }],
  });
}

show();
